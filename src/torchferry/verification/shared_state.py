"""Refuses to make separate files of methods that talk to each other through the model.

    def encode(self, x):  self.skip = self.down(x); ...
    def decode(self, z):  return self.up(z) + self.skip

Alone, `decode` is a plain function of `z`, and its file would hold one `skip` as a constant. Only a call of the one
method after the other shows that it is not.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import numpy as np

from torchferry.core.errors import ConversionError, list_briefly
from torchferry.sources.bound_model import BoundModel
from torchferry.verification import probe_values
from torchferry.verification.state_reads import call
from torchferry.verification.tolerance import differing_outputs


def check(bound_models: Mapping[str, BoundModel]) -> None:
    """The models are by their files' names, and have been traced."""
    for (writer_name, writer), (reader_name, reader) in itertools.permutations(bound_models.items(), 2):
        if writer.is_stateful:
            may_share = writer.mutates_state
        else:  # Two files of one method have each been warned of its state.
            leaves_values = any(traced.holding_input_values for traced in writer.traced_calls)
            may_share = leaves_values and writer.model is not reader.model
        if may_share and _changes_outputs(writer, reader):
            raise ConversionError(
                f"What {reader_name} returns depends on an earlier call of {writer_name}, which writes to "
                f"{_written_places(writer)}. Separate files cannot share that.",
                hint="Name the submodules that these methods call with --method, or convert one function that "
                "calls both.",
            )


def _written_places(writer: BoundModel) -> str:
    with writer.isolated_run():
        call(writer, writer.example)
        return list_briefly(f"`{name}`" for name in writer.snapshot.writes())


def _changes_outputs(writer: BoundModel, reader: BoundModel) -> bool:
    """The writer gets new values, since the reader's state may already be what the writer's example leaves."""
    writer.snapshot.restore()
    reader.snapshot.restore()
    alone = reader.run(reader.example)
    if differing_outputs(reader.run(reader.example), alone):  # it draws random numbers
        return False
    other_feeds = probe_values.resized(writer.example, writer.axes, dict(writer.axes.example), np.random.default_rng(0))
    for feed in [*other_feeds, writer.example]:
        with writer.isolated_run():
            reader.snapshot.restore()
            with reader.isolated_run():
                if call(writer, feed) is None:
                    continue
                outputs = call(reader, reader.example)
        return outputs is None or bool(differing_outputs(outputs, alone))
    return False
