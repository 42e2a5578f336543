"""Counts how many of the operators in PyTorch's own OpInfo tests convert to a file that is right.

    python benchmarks/opinfo.py --jobs 2
    python benchmarks/opinfo.py cumsum nn.functional.conv2d
    python benchmarks/opinfo.py --with torch

A case is a model that makes up to six of the calls that OpInfo lists for one operator, drawn with a fixed seed. Its
axes are fixed. It is judged on the example, and on other values where OpInfo draws them at random. `judging.py` says
what is right, and `sweeps.py` says when the exit status is 1.

Every operator is a case unless it is in one of the families of `OUT_OF_SCOPE`, or has no usable call. A call is usable
if PyTorch alone shows that a file could be held to its result:

- It takes at least one tensor. All are dense, real and not empty, and all results are tensors that NumPy can hold.
- It draws no random numbers, and returns no uninitialized memory.
- Its results stay well within the tolerance when its inputs change by a rounding error.

Importing OpInfo sets torch's seed and freezes its backend flags, so other programs should run this as a child process.
"""

import argparse
import fnmatch
import functools
import itertools
import random
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import judging
import numpy as np
import sweeps
import torch
from cases import Case
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import OpInfo, SampleInput
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

#: Families that the sweep makes no claim about, as shell patterns for an operator's name.
OUT_OF_SCOPE = {
    "private and prototype functions": "_[!_]* torch.* masked.* hash_tensor",
    "layers that are random in training": "*dropout* *.rrelu",
    "uninitialized memory": "*empty*",
    "gradients": "*backward* *.grad",
    "tests of one kernel, of an operator that is a case already": "jiterator* *.triton* *.chunked* *.without_cudnn",
    "operators on a tensor's storage or bits": "as_strided* resize* nextafter",
    "matrix factorizations that are not unique, and solvers that use them": (
        "svd *.svd *lowrank *.eig* *qr* *.householder* lu lu_* *.lu *.lu_* *.ldl* *.lstsq*"
    ),
    "the higher special functions": "*bessel* *polynomial* *.airy* *.zeta digamma *polygamma* igamma* mvlgamma*",
}

CALLS_PER_OPERATOR = 6
#: An operator is called with the first of these that it supports.
DTYPES = (torch.float32, torch.int64, torch.bool)
#: The relative change that stands for a rounding error in an input.
ROUNDING_ERROR = 4 * torch.finfo(torch.float32).eps

OPERATORS: dict[str, OpInfo] = {operator.full_name: operator for operator in op_db}

#: Marks the place of a tensor among the arguments of a call.
_TENSOR = object()


@dataclass
class Call:
    """One call of an operator, apart from its tensors, which become inputs of the model."""

    operator: OpInfo
    #: The flattened arguments, with `_TENSOR` for each tensor.
    leaves: list[Any]
    structure: pytree.TreeSpec

    def run(self, tensors: Iterator[torch.Tensor]) -> list[torch.Tensor]:
        """Takes as many tensors as it needs. A complex result is returned as its real and imaginary parts."""
        leaves = [next(tensors) if leaf is _TENSOR else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        results = []
        for result in pytree.tree_leaves(self.operator(*args, **kwargs)):
            if result.is_complex():
                result = torch.view_as_real(result.resolve_conj())
            results.append(result)
        return results


@dataclass
class SampledCall:
    """A call with values for its tensors."""

    call: Call
    tensors: list[torch.Tensor]

    def signature(self) -> str:
        """Everything but the values of the tensors."""
        return repr((self.call.leaves, [(tensor.shape, tensor.dtype) for tensor in self.tensors]))


class OperatorModel(torch.nn.Module):
    def __init__(self, calls: Sequence[Call]) -> None:
        super().__init__()
        self.calls = calls

    def forward(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        remaining = iter(tensors)
        results = []
        for call in self.calls:
            results.extend(call.run(remaining))
        return results


class RandomnessDetector(TorchDispatchMode):
    """Notices random draws. It watches each kernel, as OpInfo restores the generator after a random operator."""

    has_drawn = False

    def __torch_dispatch__(self, kernel: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = torch.get_rng_state()
        result = kernel(*args, **(kwargs or {}))
        if not torch.equal(before, torch.get_rng_state()):
            self.has_drawn = True
        return result


@functools.cache
def build_case(name: str) -> Case | None:
    """Returns None for an operator that is not a case."""
    operator = OPERATORS[name]
    # torch 2.11 lacks this flag.
    if _is_out_of_scope(name) or getattr(operator, "has_nondeterministic_output", False):
        return None
    pairs = list(zip(_draw_calls(operator, seed=0), _draw_calls(operator, seed=1)))
    random.Random(name).shuffle(pairs)
    usable_pairs = ((first, second) for first, second in pairs if _is_usable(first))

    calls = []
    example = []
    other_values = []
    for first, second in itertools.islice(usable_pairs, CALLS_PER_OPERATOR):
        calls.append(first.call)
        example.extend(first.tensors)
        if second.signature() == first.signature() and _is_usable(second):
            other_values.extend(second.tensors)
        else:
            other_values.extend(first.tensors)
    if not calls:
        return None
    return Case(OperatorModel(calls).eval(), [{"tensors": example}, {"tensors": other_values}], dynamic={})


def _is_out_of_scope(name: str) -> bool:
    patterns = " ".join(OUT_OF_SCOPE.values()).split()
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _draw_calls(operator: OpInfo, seed: int) -> list[SampledCall]:
    """Returns OpInfo's calls of an operator on plain tensors."""
    dtypes = [dtype for dtype in DTYPES if operator.supports_dtype(dtype, "cpu")]
    if not dtypes:
        return []
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    samples = operator.sample_inputs("cpu", dtypes[0], set_seed=False)
    calls = [_split_arguments(operator, sample) for sample in samples]
    return [call for call in calls if call is not None]


def _split_arguments(operator: OpInfo, sample: SampleInput) -> SampledCall | None:
    """Returns None unless there are tensors, and a file could take them all."""
    leaves, structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
    tensors = [leaf for leaf in leaves if torch.is_tensor(leaf)]
    if not tensors or not all(_is_plain(tensor) for tensor in tensors):
        return None
    call = Call(operator, [_TENSOR if torch.is_tensor(leaf) else leaf for leaf in leaves], structure)
    return SampledCall(call, [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors])


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_complex() and tensor.numel() > 0


def _is_usable(sampled: SampledCall) -> bool:
    generator = torch.Generator().manual_seed(0)
    perturbed = [_perturb(tensor, generator) for tensor in sampled.tensors]
    try:
        with RandomnessDetector() as detector:
            results = sampled.call.run(iter(judging.copy_tensors(sampled.tensors)))
        expected = judging.arrays_in(results)
        shifted = judging.arrays_in(sampled.call.run(iter(perturbed)))
    except Exception:  # PyTorch rejects the call, or a result is no tensor that NumPy can hold.
        return False
    if detector.has_drawn or not expected:
        return False
    return judging.find_difference(shifted, expected, judging.TOLERANCE / 4) is None


def _perturb(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor.clone()
    factors = torch.empty_like(tensor).uniform_(1 - ROUNDING_ERROR, 1 + ROUNDING_ERROR, generator=generator)
    return tensor * factors


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    sweeps.add_options(parser)
    judging.add_options(parser)
    options = parser.parse_args()
    conversion = judging.Conversion.from_options(options)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # The workers are forked, and a pool of threads would hang in them.

    def judge(name: str, folder: Path) -> sweeps.Outcome:
        return judging.judge(build_case(name), conversion, folder)

    names = sweeps.select(OPERATORS, options, is_usable=lambda name: build_case(name) is not None)
    passed = sweeps.run(f"opinfo, {conversion.target}", names, judge, conversion.known_failures("opinfo"), options)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
