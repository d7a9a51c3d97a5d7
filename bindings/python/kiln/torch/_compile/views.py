"""Follows a tensor through copies, changes of type and views that keep an axis whole."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from kiln.torch._compile.nodes import (
    FLOATS,
    aten,
    call,
    equal,
    fake,
    is_tensor,
    operation,
    replace,
    same_sizes,
    shape,
)

_COPIES = {"clone", "alias", "detach", "convert_element_type"}
_RESHAPES = {"view", "_unsafe_view", "reshape", "squeeze", "unsqueeze"}


def is_reshape(node: Node) -> bool:
    return operation(node) in _RESHAPES and node.target is not aten.view.dtype


def is_view(node: Node) -> bool:
    """It has the same elements in another arrangement."""
    return is_reshape(node) or operation(node) == "permute"


def is_copy(node: Node, dtype: torch.dtype | None = None) -> bool:
    """It has its input's values, at the precision of `dtype` or better."""
    name = operation(node)
    if name in _COPIES:
        return fake(node.args[0]).dtype in FLOATS and fake(node).dtype in (
            (dtype, torch.float32) if dtype else FLOATS
        )
    resizes = is_reshape(node) or name in ("expand", "slice")
    return resizes and is_tensor(node) and same_sizes(shape(node), shape(node.args[0]))


def uncopied(node: Node, dtype: torch.dtype | None = None) -> Node:
    while is_copy(node, dtype):
        node = node.args[0]
    return node


def unshaped(node: Node) -> Node:
    """The first tensor that had these values in this order."""
    while is_copy(node) or is_reshape(node):
        node = node.args[0]
    return node


def drop_round_trips(graph: Graph) -> None:
    """An operation in place on a view, such as an instance norm's result, leaves one behind."""
    for node in list(graph.nodes):
        if is_reshape(node) and is_reshape(between := node.args[0]):
            source = between.args[0]
            if same_sizes(shape(source), shape(node)):
                replace(node, source)


def axis_after(view: Node, axis: int) -> int | None:
    """Where an axis of the view's input lies in its result, if it is still one whole axis."""
    before, after = shape(view.args[0]), shape(view)
    if operation(view) == "permute":
        return [each % len(before) for each in view.args[1]].index(axis)
    outer = math.prod(before[:axis])
    whole = (
        place
        for place, size in enumerate(after)
        if equal(size, before[axis]) and equal(math.prod(after[:place]), outer)
    )
    return min(whole, key=lambda place: abs(place - axis), default=None)


class Origin(NamedTuple):
    node: Node
    views: Sequence[Node]  # those that lead from it, in order

    def axis(self, axis: int) -> int | None:
        """Where the origin's axis ends up."""
        place: int | None = axis
        for view in self.views:
            place = None if place is None else axis_after(view, place)
        return place


def origin(node: Node) -> Origin:
    """The tensor whose elements `node` has."""
    views: list[Node] = []
    while is_view(node := uncopied(node)):
        views.insert(0, node)
        node = node.args[0]
    return Origin(node, views)


def viewed(node: Node, views: Sequence[Node]) -> Node:
    """Applies the same views to another tensor, which may have other strides."""
    for view in views:
        if operation(view) in ("permute", "squeeze", "unsqueeze"):
            node = call(view.target, node, *view.args[1:])
        else:
            node = call(aten.reshape.default, node, view.args[1])
    return node


def can_undo(view: Node) -> bool:
    return operation(view) == "permute" or all(isinstance(n, int) for n in shape(view.args[0]))


def unviewed(node: Node, views: Sequence[Node]) -> Node:
    """The tensor of which `node` would be those views."""
    for view in reversed(views):
        if operation(view) == "permute":
            order = [axis_after(view, axis) for axis in range(fake(view).dim())]
            node = call(aten.permute.default, node, order)
        else:
            node = call(aten.reshape.default, node, list(shape(view.args[0])))
    return node
