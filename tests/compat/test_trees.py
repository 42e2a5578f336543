"""Our walk through an operator's arguments agrees with torch's."""

import collections

import pytest
import torch
from torch.utils import _pytree

from torchferry.compat.torch_private import tree_leaves, tree_map

Pair = collections.namedtuple("Pair", "first second")
X = torch.ones(2)


@pytest.mark.parametrize(
    "tree",
    [
        None,
        ((), [], {}),
        ((X, [1, 2.0, None]), {"b": "text", "a": (torch.float32, slice(1))}),
        [Pair(X, [3]), collections.OrderedDict(z=[X]), torch.Size([2, 3]), X.max(0), collections.deque([4])],
    ],
)
def test_the_same_leaves_and_structure(tree):
    assert list(map(id, tree_leaves(tree))) == list(map(id, _pytree.tree_leaves(tree)))
    assert repr(tree_map(id, tree)) == repr(_pytree.tree_map(id, tree))
