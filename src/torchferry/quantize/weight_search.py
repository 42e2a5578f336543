"""Chooses a form for each weight, so that the error stays within `--max-error`. `search.py` says how that is measured.

A precision has a ladder of forms from mild to strong, such as 8 bits and then 4. A weight that hurts in a strong form
takes a milder one, and only if it hurts in all of them does it stay in float32:

1. Find the strongest form that all weights can take together. If it is the last, the search is over.
2. Move as many weights as possible to the next form. Repeat that, with those that moved, for each further form.

Step 2 tries groups of neighbors alone, and ranks them by the squared error that they add for each element. So of
two weights that hurt alike, the larger is quantized first. A bisection then finds how many groups fit.
"""

from __future__ import annotations

import bisect
import collections
import functools
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from torchferry.core.arrays import Feed, Outputs
from torchferry.core.diagnostics import Diagnostics
from torchferry.core.errors import ConversionError, list_briefly
from torchferry.core.interface import Interface
from torchferry.quantize.calibration import CalibrationData
from torchferry.quantize.error import quantization_error
from torchferry.quantize.quantizer import Ranges
from torchferry.quantize.search import PrecisionSearch, ReferenceSet
from torchferry.quantize.settings import QuantizationSettings
from torchferry.quantize.token_error import token_error
from torchferry.quantize.weights import Form, Role, Weight, WeightQuantization, WeightWriter
from torchferry.verification.verifier import Verifier

#: Ranking costs one file for each group.
_MAX_GROUPS = 16


class WeightSearch(PrecisionSearch):
    """The search of the precisions that need no calibration. What it chooses are pairs of a weight and a form."""

    #: So many of a set's inputs rank the groups.
    _ranking_inputs = 8
    #: A choice that only just passes would fail on half of all new inputs. So a bisection stops at this share.
    _share_of_tolerance = 0.92

    def __init__(self, settings: QuantizationSettings, model: ir.Model, path: Path, verifier: Verifier) -> None:
        super().__init__(settings, model, path, verifier)
        #: The forms of the file that was written last.
        self._forms: dict[Weight, Form] = {}
        self._rankings: dict[Form, list[set[str]]] = {}

    def run(self, diagnostics: Diagnostics) -> Interface:
        interface = super().run(diagnostics)
        self._note_forms(diagnostics)
        return interface

    # What is measured

    def _gather(self, diagnostics: Diagnostics) -> CalibrationData:
        """Leaves out the probes of far larger values than the example's, which would drown all others in the mean."""
        data = super()._gather(diagnostics)
        far = [feed for result, feed in zip(self._verifier.probe_results, self._probes) if result.probe.is_far]

        def ordinary(feeds: list[Feed]) -> list[Feed]:
            return [feed for feed in feeds if not any(_are_equal(feed, other) for other in far)]

        return replace(data, selection=ordinary(data.selection) or data.selection, held_out=ordinary(data.held_out))

    def _calibrate(self, feeds: Sequence[Feed], diagnostics: Diagnostics) -> Ranges:
        return {}

    def _error_on(self, test_set: ReferenceSet) -> float:
        """An output with a score for each token of an embedding must also keep its distribution."""
        got = [self._run(feed) for feed in test_set.feeds]
        errors = [quantization_error(got, test_set.expected)]
        for name in self._token_scores(test_set.expected[0]):
            errors.append(token_error([each[name] for each in got], [each[name] for each in test_set.expected]))
        return max(errors)

    def _token_scores(self, outputs: Outputs) -> list[str]:
        """Returns the outputs that end in a product with as many channels as an embedding has rows."""
        embedded = {len(weight.matrix) for weight in self._weights if weight.has_reader(Role.LOOKUP)}
        scored = {len(weight.matrix) for weight in self._weights if weight.has_reader(Role.PRODUCT)}
        widths = {weight.matrix.shape[1] for weight in self._weights}
        sizes = (embedded & scored) - widths
        return [name for name, y in outputs.items() if y.dtype.kind == "f" and y.ndim and y.shape[-1] in sizes]

    # What is chosen

    @functools.cached_property
    def _weights(self) -> list[Weight]:
        return self._new_writer().weights()

    @property
    def _ladder(self) -> Sequence[Form]:
        """The forms of this precision, from the mildest to the strongest."""
        return self._quantization.writer.FORMS[self._settings.kind]

    @property
    def _quantization(self) -> WeightQuantization:
        assert isinstance(self._settings.quantization, WeightQuantization)
        return self._settings.quantization

    def _keys(self, form: Form) -> dict[str, Weight]:
        """Returns the weights that can take this form, by the key that chooses it for them."""
        weights = enumerate(self._weights)
        return {f"{form.name} {index}": weight for index, weight in weights if weight.can_take(form)}

    def _layer_names(self) -> dict[str, str]:
        mildest = self._ladder[0]
        return {key: weight.name for key, weight in self._keys(mildest).items()}

    def _quantized(self, chosen: Collection[str]) -> ir.Model:
        """Each weight takes the strongest of the forms that are chosen for it."""
        self._forms = {}
        for form in self._ladder:
            self._forms |= {weight: form for key, weight in self._keys(form).items() if key in chosen}
        return self._new_writer().quantize(self._forms)

    def _new_writer(self) -> WeightWriter:
        return self._quantization.writer(self._quantization.final_graph(self._model))

    # The search

    def _choose(self, layers: list[str], test_sets: list[ReferenceSet], diagnostics: Diagnostics) -> set[str]:
        kind = self._settings.kind
        tolerance = self._settings.max_error
        if not layers:
            hint = "Only matrices of float32 with at least 256 elements are. Leave out --precision."
            raise ConversionError(f"The file has no weight that can be {kind}.", hint=hint)
        diagnostics.stage("Rounding the weights")
        ladder = self._ladder
        for passed in range(len(ladder), -1, -1):
            chosen = {key for form in ladder[:passed] for key in self._keys(form)}
            if not chosen or self._error_with(chosen, test_sets) <= tolerance:
                break

        eligible = set(self._weights)
        for form in ladder[passed:]:
            candidates = {key: weight for key, weight in self._keys(form).items() if weight in eligible}
            if not candidates:
                break
            # The last set is the one on which the choice so far has failed.
            groups = [group & candidates.keys() for group in self._ranking(form, chosen, test_sets[-1], diagnostics)]
            chosen = self._extended(chosen, [group for group in groups if group], test_sets)
            eligible = {weight for key, weight in candidates.items() if key in chosen}
        if not chosen:
            raise ConversionError(
                f"The file cannot be quantized: no weight can be {ladder[0].value} within an error of {tolerance:g}. "
                f"All together give {self._error_with(layers, test_sets):.3g}. {self._rejection or ''}".strip(),
                hint="Nothing was written. Raise --max-error, give more typical inputs, or leave out --precision.",
            )
        return chosen

    def _extended(self, base: set[str], ranked: list[set[str]], test_sets: list[ReferenceSet]) -> set[str]:
        """Returns `base` with as many of the groups as the tolerance permits, which may be none."""

        def with_groups(count: int) -> set[str]:
            return base.union(*ranked[:count])

        def error_with_groups(count: int) -> float:
            return self._error_with(with_groups(count), test_sets)

        # The counts start at 1, so the number of those that pass is also the largest that does.
        goal = self._share_of_tolerance * self._settings.max_error
        return with_groups(bisect.bisect(range(1, len(ranked) + 1), goal, key=error_with_groups))

    def _ranking(self, form: Form, base: set[str], test_set: ReferenceSet, diagnostics: Diagnostics) -> list[set[str]]:
        """Returns the keys of this form in groups, by what each adds to `base`. It is slow, and so is done once."""
        if form in self._rankings:
            return self._rankings[form]
        ranking_sets = [test_set.part(0, self._ranking_inputs)]
        base_error = self._error_with(base, ranking_sets) if base else 0
        groups = _grouped({key: weight.matrix.size for key, weight in self._keys(form).items()})
        costs = []
        for done, group in enumerate(groups):
            diagnostics.stage("Trying weights", done, len(groups))
            error = self._error_with(base | group.keys(), ranking_sets)
            costs.append((error**2 - base_error**2) / sum(group.values()))
        self._rankings[form] = [set(groups[index]) for index in np.argsort(costs, kind="stable")]
        return self._rankings[form]

    def _note_forms(self, diagnostics: Diagnostics) -> None:
        """Tells which weights have a milder form than they could have had."""
        strongest = self._ladder[-1]
        held_back = collections.defaultdict(list)
        for weight, form in self._forms.items():
            if form is not strongest and weight.can_take(strongest):
                held_back[form].append(weight.name)
        for form, names in held_back.items():
            kept = f"Kept {len(names)} of {len(self._weights)} weights {form.value}"
            diagnostics.note(f"{kept}: {list_briefly(names)}.")
        if held_back and set(self._forms.values()) == {self._ladder[0]}:
            diagnostics.warn(f"Within --max-error, no weight of {self._path.name} can be {self._ladder[1].value}.")


def _grouped(sizes: dict[str, int]) -> list[dict[str, int]]:
    """Joins the smallest pair of neighbors until the groups are few enough. So a large weight stays alone."""
    groups = [{key: size} for key, size in sizes.items()]
    while len(groups) > _MAX_GROUPS:
        totals = np.array([sum(group.values()) for group in groups])
        first = int(np.argmin(totals[:-1] + totals[1:]))
        groups[first] |= groups.pop(first + 1)
    return groups


def _are_equal(feed: Feed, other: Feed) -> bool:
    return all(np.array_equal(array, other[name]) for name, array in feed.items())
