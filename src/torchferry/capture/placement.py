"""Decides which nodes belong in a graph, as opposed to the subgraphs of its Ifs and Loops.

A graph gets the nodes that it needs whichever way its Ifs go. So for each If, it has to be found what both sides need:

    b = If(test, then=relu(a), else=a)      both sides need `a`, and so all that `a` needs

A mixture of experts has hundreds of Ifs in a row. To take time linear in their number, the two sides are walked
together, latest node first, and only as far as the nodes at which they meet.
"""

from __future__ import annotations

import heapq
from collections.abc import Container, Iterable, Sequence

from torchferry.capture.ir.values import CARRIED, Node, Value, operands, resolved, subgraph_results, topological_order


def is_standard(node: Node, op_type: str) -> bool:
    """Whether the node is this ONNX operator, and not a custom one of the same name."""
    return node.op == op_type and not node.domain


class Placement:
    """Places the nodes of one model, whose outputs it is given."""

    def __init__(self, outputs: Iterable[Value]) -> None:
        self._order = topological_order(outputs)
        self._positions = {node: position for position, node in enumerate(self._order)}
        self._loop_invariants: dict[Node, list[Node]] = {}
        self._loop_states: dict[Node, frozenset[Node]] = {}

    def nodes_for(self, results: Sequence[Value], in_scope: Container[Value] = ()) -> list[Node]:
        """The nodes that the results need whichever way the Ifs go, and the loop-invariant nodes of Loop bodies.

        They are in topological order. What is `in_scope` has been computed by an outer graph, and is left out.
        """
        found: set[Node] = set()
        meeting_points: dict[Node, list[Node]] = {}
        pending = [resolved(value).node for value in results]
        ifs: list[Node] = []
        while pending or ifs:
            if not pending:  # The Ifs wait, since the walk of their sides can stop at all that is found by then.
                pending += self._where_sides_meet(ifs.pop(), found, in_scope, meeting_points)
                continue
            node = pending.pop()
            if node in found or node.outputs[0] in in_scope:
                continue
            found.add(node)
            pending += self._always_read_by(node)
            if is_standard(node, "If"):
                ifs.append(node)
        return sorted(found, key=self._positions.__getitem__)

    def _always_read_by(self, node: Node) -> list[Node]:
        nodes = [resolved(value).node for value in operands(node)]
        if subgraph_results(node) and not is_standard(node, "If"):
            nodes += self._loop_invariant(node)
        return nodes

    def _where_sides_meet(
        self, if_node: Node, found: set[Node], in_scope: Container[Value], cache: dict[Node, list[Node]]
    ) -> list[Node]:
        """The latest nodes that both sides need. What they need through a node that is placed already is left out."""
        if if_node in cache:
            return cache[if_node]
        sides_by_node: dict[Node, set[str]] = {}
        latest_first: list[int] = []

        def reach(nodes: Iterable[Node], sides: set[str]) -> None:
            for node in nodes:
                if node in found or node.outputs[0] in in_scope:
                    continue
                if node not in sides_by_node:
                    heapq.heappush(latest_first, -self._positions[node])
                sides_by_node.setdefault(node, set()).update(sides)

        for side in ("then", "else"):
            reach([resolved(value).node for value in if_node.attrs[side]], {side})
        common = []
        while latest_first:
            node = self._order[-heapq.heappop(latest_first)]
            sides = sides_by_node[node]
            if len(sides) == 2:
                common.append(node)
                continue
            reach(self._always_read_by(node), sides)
            if is_standard(node, "If"):
                reach(self._where_sides_meet(node, found, in_scope, cache), sides)
        cache[if_node] = common
        return common

    def _loop_invariant(self, loop: Node) -> list[Node]:
        if loop not in self._loop_invariants:
            state = loop.attrs["carried"][0].node
            body = self.nodes_for(subgraph_results(loop))
            self._loop_invariants[loop] = [node for node in body if state not in self._loop_states_read_by(node)]
        return self._loop_invariants[loop]

    def _loop_states_read_by(self, node: Node) -> frozenset[Node]:
        """The `CARRIED` nodes of enclosing Loops on which a node depends, directly or not."""
        if node in self._loop_states:
            return self._loop_states[node]
        for ancestor in topological_order(node.outputs[:1]):
            if ancestor in self._loop_states:
                continue
            states = {ancestor} if ancestor.op == CARRIED else set()
            for value in (*operands(ancestor), *subgraph_results(ancestor)):
                states |= self._loop_states[resolved(value).node]
            # A Loop's own state is not visible from outside it.
            states -= {value.node for value in ancestor.attrs.get("carried", ())}
            self._loop_states[ancestor] = frozenset(states)
        return self._loop_states[node]
