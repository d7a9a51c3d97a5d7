"""Arithmetic on what is the same for all the pixels of a channel.

It is done by ordinary ATen nodes in f32. Freezing folds them, and without freezing they follow the
weights. Numbers are kept beside the tensors, so that they need no kernel.
"""

import math
from typing import NamedTuple

import torch
from torch.fx import Node

from kiln.torch._compile.nodes import (
    FLOATS,
    aten,
    call,
    call_after,
    converted,
    equal,
    fake,
    is_tensor,
    operation,
    same_sizes,
    shape,
)
from kiln.torch._compile.views import origin, uncopied, unshaped


def number(value: object) -> float | None:
    """The finite number that an argument is, or is filled with."""
    if isinstance(value, Node) and is_tensor(value):
        node = origin(value).node
        filler = {"full": 1, "scalar_tensor": 0}.get(operation(node))
        value = None if filler is None else node.args[filler]
        if isinstance(value, (int, float)) and fake(node).dtype not in FLOATS:
            return None
    return float(value) if isinstance(value, (int, float)) and math.isfinite(value) else None


def unexpanded(node: Node) -> Node:
    while operation(uncopied(node)) == "expand":
        node = uncopied(node).args[0]
    return node


def varying_axes(operand: Node, rank: int) -> set[int]:
    """Those of a result of this rank along which the operand isn't broadcast."""
    sizes = shape(unexpanded(operand))
    return {axis for axis, size in enumerate(sizes, rank - len(sizes)) if not equal(size, 1)}


def reshaped(node: Node, sizes: list[int]) -> Node:
    """Reads the tensor that `node` was itself reshaped or converted from."""
    node = unshaped(node)
    if len(sizes) == fake(node).dim() and all(
        size == -1 or equal(size, present) for size, present in zip(sizes, shape(node), strict=True)
    ):
        return node
    return call(aten.reshape.default, node, sizes)


class Vector(NamedTuple):
    """factor * node, or just the factor. The node's shape is (C) or (N, C), where C may be 1."""

    factor: float
    node: Node | None = None

    @property
    def per_image(self) -> bool:
        return self.node is not None and fake(self.node).dim() == 2

    def times(self, other: "Vector") -> "Vector":
        factor = self.factor * other.factor
        if ZERO in (self, other):
            return ZERO
        if self.node is None or other.node is None:
            return Vector(factor, self.node or other.node)
        return Vector(factor, call(aten.mul.Tensor, _wide(self.node), _wide(other.node)))

    def plus(self, other: "Vector") -> "Vector":
        if ZERO in (self, other):
            return other if self == ZERO else self
        if self.node is None and other.node is None:
            return Vector(self.factor + other.factor)
        first, second = (self, other) if self.node else (other, self)
        return Vector(1.0, call(aten.add.Tensor, first.value(), second.value()))

    def inverse(self) -> "Vector":
        return Vector(
            1 / self.factor, self.node and call(aten.reciprocal.default, _wide(self.node))
        )

    def value(self) -> Node | float:
        """In f32, with the factor applied."""
        if self.node is None:
            return self.factor
        node = _wide(self.node)
        return node if self.factor == 1 else call(aten.mul.Tensor, node, self.factor)

    def tensor(self, channels: int, beside: Node) -> Node:
        """With a value for every channel, on the device of `beside`."""
        if self.node is None:
            like = {"dtype": torch.float32, "device": fake(beside).device}
            return call_after(beside, aten.full.default, [channels], self.factor, **like)
        node = self.node if self.factor == 1 else self.value()
        sizes = shape(node)
        if same_sizes(sizes[-1:], [channels]):
            return node
        return call(aten.expand.default, node, [-1] * (len(sizes) - 1) + [channels])


ZERO, ONE = Vector(0.0), Vector(1.0)


def _wide(node: Node) -> Node:
    return converted(node, torch.float32)


def vector(operand: object, rank: int, channel_axis: int) -> Vector:
    """An operand that varies along the channels and the batch at most."""
    if (constant := number(operand)) is not None:
        return Vector(constant)
    assert isinstance(operand, Node)
    node, axes = unexpanded(operand), varying_axes(operand, rank)
    channels = int(shape(node)[channel_axis - rank]) if channel_axis in axes else 1
    return Vector(1.0, reshaped(node, [-1, channels] if axes - {channel_axis} else [channels]))


class Affine(NamedTuple):
    """scale * x + shift"""

    scale: Vector = ONE
    shift: Vector = ZERO

    def then(self, outer: "Affine") -> "Affine":
        return Affine(
            self.scale.times(outer.scale), self.shift.times(outer.scale).plus(outer.shift)
        )


def weight_and_bias(weight: Node | None, bias: Node | None) -> Affine:
    return Affine(Vector(1.0, weight), ZERO if bias is None else Vector(1.0, bias))
