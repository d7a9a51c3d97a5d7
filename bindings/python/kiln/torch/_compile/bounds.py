"""Bounds the magnitude of a tensor that comes from a norm, without reading it.

None of n values is over sqrt(n) times their root mean square, whatever they are. That can be a
thousand times the largest, which costs a floating-point type only some of its range.
"""

import functools
import math
import operator
from collections.abc import Sequence

import torch
from torch.fx import Node

from kiln.torch._compile.activations import named
from kiln.torch._compile.inductor import is_erased
from kiln.torch._compile.nodes import (
    aten,
    call,
    call_after,
    converted,
    example,
    fake,
    operation,
    shape,
)
from kiln.torch._compile.norms import GroupNorm, normalisation
from kiln.torch._compile.statistics import GROUP_NORM
from kiln.torch._compile.steps import Kind, step_before
from kiln.torch._compile.vectors import Affine, Vector, weight_and_bias
from kiln.torch._compile.views import is_copy, is_view, uncopied
from kiln.torch._fused import Activation, Layer

# With more, the bound is so loose that typical values are subnormal in e4m3.
_MOST_VALUES = 2**23


def largest(tensor: Node) -> Node:
    """Its magnitude, as f32 of shape (1)."""
    found = call(aten.amax.default, call(aten.abs.default, tensor), list(range(fake(tensor).dim())))
    return converted(call(aten.reshape.default, found, [1]), torch.float32)


def _largest(vector: Vector) -> Vector:
    return Vector(abs(vector.factor), vector.node and largest(vector.node))


def _after_affine(bound: Vector, affine: Affine) -> Vector:
    return bound.times(_largest(affine.scale)).plus(_largest(affine.shift))


def _after_activation(bound: Vector | None, activation: Activation | None) -> Vector | None:
    if not bound or not activation:
        return None
    if activation.name in ("identity", "relu", "clipped_relu", "silu", "gelu", "tanh"):
        return bound
    if activation.name in ("leaky_relu", "elu") and activation.coefficient is not None:
        return bound.times(Vector(max(1.0, abs(activation.coefficient))))
    return None


def _of_norm(tensor: Node, axes: Sequence[int], gain: float, channels: int = 1) -> Vector | None:
    """Over these axes, and as many channels."""
    sizes = {axis: shape(tensor)[axis] for axis in axes}
    if (example(channels * math.prod(sizes.values())) or math.inf) > _MOST_VALUES:
        return None
    fixed = channels * math.prod(size for size in sizes.values() if isinstance(size, int))
    known = abs(gain) * math.sqrt(fixed)
    symbolic = [axis for axis, size in sizes.items() if not isinstance(size, int)]
    if not symbolic:
        return Vector(known)
    like = {"dtype": torch.float32, "device": fake(tensor).device}
    count = call_after(tensor, aten.full.default, [1], 1.0, **like)
    for axis in symbolic:
        count = call(aten.mul.Tensor, count, call(aten.sym_size.int, tensor, axis))
    return Vector(known, call(aten.sqrt.default, count))


def _of_group_norm(result: Node, norm: GroupNorm) -> Vector | None:
    weight, bias = (each and uncopied(each) for each in (norm.weight, norm.bias))
    if any(each and is_erased(each) for each in (weight, bias)):
        return None
    width = int(shape(result)[1]) // norm.groups
    bound = _of_norm(result, range(2, fake(result).dim()), norm.gain, width)
    return bound and _after_affine(bound, weight_and_bias(weight, bias))


def _of_channel_norm(result: Node) -> Vector | None:
    """If it is a layer's normalised result."""
    site = result.args[0].meta.get("kiln_site") if result.target is operator.getitem else None
    layer: Layer[Node] | None = site and site.layer
    if not layer or not (norm := layer.channel_norm):
        return None
    if layer.results()[result.args[1]] != ("y" if norm.in_place else "normalized"):
        return None
    bound = Vector(1.0 if norm.norm == "l2" else math.sqrt(shape(result)[1]))
    bound = _after_affine(bound, weight_and_bias(norm.weight, norm.bias))
    return _after_activation(bound, norm.activation)


def bound_of(node: Node, dtype: torch.dtype) -> Vector | None:
    """No element is larger, but for rounding. Its node, if any, has one value."""
    if norm := node.meta.get(GROUP_NORM):
        return _of_group_norm(node, norm)
    if spread := normalisation(node):
        return _of_norm(node, sorted(spread.axes), spread.gain)
    if is_copy(node) or is_view(node) or operation(node) == "slice":
        return bound_of(node.args[0], dtype)
    if operation(node) == "cat":
        parts = [bound for part in node.args[0] if (bound := bound_of(part, dtype))]
        return functools.reduce(Vector.plus, parts) if len(parts) == len(node.args[0]) else None
    step = step_before(node, dtype) if fake(node).dim() > 2 else None
    if not step:
        return _of_channel_norm(node)
    # With values for each image, one image's infinity would spoil the bound for all.
    if step.kind is Kind.RESIDUAL or step.per_image:
        return None
    if not (bound := bound_of(step.source, dtype)):
        return None
    if step.kind is Kind.FUNCTION:
        return _after_activation(bound, named([step]))
    return _after_affine(bound, step.affine())
