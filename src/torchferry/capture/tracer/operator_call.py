"""One call of an aten or custom operator, as the dispatch mode receives it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torchferry.capture.symbolic.sym_node import hint
from torchferry.compat import torch_private
from torchferry.compat.torch_private import tree_leaves, tree_map

Args = Sequence[Any]
Kwargs = dict[str, Any]


@dataclass(slots=True, eq=False)
class OperatorCall:
    """An operator and its arguments, in which tensors are real and numbers may be symbolic."""

    #: The overload, such as `torch.ops.aten.add.Tensor`.
    operator: Any
    #: The name under which rules are registered: "add" for an aten operator, and "library::name" for any other.
    name: str
    args: Args
    kwargs: Kwargs
    #: The tensors, numbers and other objects in all of the arguments.
    leaves: list[Any] = field(init=False)

    def __post_init__(self) -> None:
        self.leaves = tree_leaves((self.args, self.kwargs))

    def run(self) -> Any:
        """Runs the real operator, with each symbolic number replaced by its hint."""
        return self.operator(*tree_map(hint, self.args), **tree_map(hint, self.kwargs))

    def has_tag(self, tag: Any) -> bool:
        return tag in self.operator.tags

    def written_parameters(self) -> list[str]:
        """Returns the names of the parameters that the operator writes to, such as "self" or "out"."""
        return [name for name, _, is_written, _ in torch_private.parameters_of(self.operator) if is_written]

    def arguments_by_name(self) -> Kwargs:
        """Returns the arguments that were passed, by the names of their parameters."""
        names = [name for name, *_ in torch_private.parameters_of(self.operator)]
        return dict(zip(names, self.args)) | self.kwargs

    def with_defaults(self) -> OperatorCall:
        """Returns the call with every argument filled in. The dispatcher leaves out those that equal their default."""
        args = list(self.args)
        kwargs = {}
        for position, (name, is_keyword_only, _, default) in enumerate(torch_private.parameters_of(self.operator)):
            if is_keyword_only:
                kwargs[name] = self.kwargs.get(name, default)
            elif position >= len(self.args):
                args.append(self.kwargs.get(name, default))
        return OperatorCall(self.operator, self.name, args, kwargs)
