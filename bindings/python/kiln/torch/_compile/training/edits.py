"""Replaces tensors, and removes the copies that lie between one layer and the next."""

import operator

import torch
from torch.fx import Graph, Node

from kiln.torch._compile import layouts
from kiln.torch._compile.inductor import is_aten, is_erased
from kiln.torch._compile.nodes import (
    FLOATS,
    aten,
    fake,
    is_tensor,
    operation,
    prims,
    replace,
    same_sizes,
    shape,
)
from kiln.torch._compile.sizes import detach_sizes
from kiln.torch._compile.views import is_reshape, is_view
from kiln.torch._fused import fused_convolution

PRODUCTS = "mm", "addmm"


def is_conversion(node: Node) -> bool:
    return node.target is prims.convert_element_type.default


def unwidened(node: Node) -> Node:
    """Autocast gives a group norm its input in f32."""
    widens = is_conversion(node) and fake(node).dtype == torch.float32
    return node.args[0] if widens and fake(node.args[0]).dtype in FLOATS else node


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def is_stored(node: Node) -> bool:
    """Whether it is a layer's result, which is in memory whatever Inductor fuses."""
    while is_view(node):
        node = node.args[0]
    is_item = node.target is operator.getitem
    return node.args[0].target is fused_convolution if is_item else operation(node) in PRODUCTS


def reshaped_like(node: Node, other: Node) -> Node:
    if same_sizes(shape(node), shape(other)):
        return node
    reshaped: Node = layouts.trace(node.graph, lambda x, like: x.reshape(like.shape), node, other)
    detach_sizes(node.graph)  # `other` may be about to go
    return reshaped


def substitute(old: Node, new: Node) -> None:
    """`new` has the same elements, maybe in another shape or type. Readers that only take `old`
    to that shape or type are dropped, so a result in f32 is never rounded on its way to f32."""
    for user in list(old.users):
        alike = is_tensor(user) and same_sizes(shape(user), shape(new))
        restores = is_conversion(user) and fake(user).dtype == fake(new).dtype
        if alike and (is_reshape(user) or restores):
            substitute(user, new)
    if old.users:
        with layouts.in_place_of(old):
            if fake(new).dtype != fake(old).dtype:
                convert = prims.convert_element_type.default
                new = layouts.call(old.graph, convert, new, fake(old).dtype)
            old.replace_all_uses_with(reshaped_like(new, old))
    old.graph.erase_node(old)


def _original(node: Node) -> Node | None:
    """An earlier tensor with the same values, shape and type."""
    if operation(node) in ("alias", "clone"):
        return node.args[0]
    if node.target is aten.copy.default:
        source = node.args[1]
        alike = is_tensor(source) and same_sizes(shape(source), shape(node))
        same = alike and fake(source).dtype == fake(node).dtype
        return source if same and fake(source).device == fake(node).device else None
    source = node
    while is_reshape(source):
        source = source.args[0]
        if same_sizes(shape(source), shape(node)):
            return source
    return None


def drop_copies(graph: Graph) -> None:
    """Autograd leaves many around an activation in place, and they would fix the layout."""
    for node in list(graph.nodes):
        if is_erased(node) or not is_tensor(node) or not (source := _original(node)):
            continue
        base = source
        while (viewed := layouts.viewed(base)) is not None:
            base = viewed
        # An input may be written to later, and the caller can tell an output from its copy.
        unseen = all(is_aten(user) or user.target is fused_convolution for user in node.users)
        if base.op == "call_function" and unseen and fake(node).dim() > 1:
            replace(node, source)
