"""Moves a layer to fp8, if that makes it faster.

Ordinary ATen nodes round its input and its filter. So Inductor writes e4m3 in the kernel that
applies the norm and the activation, and freezing folds the filter's part.
"""

import dataclasses
import math
from collections.abc import Callable

import torch
from torch.fx import Node

from kiln.torch._compile.activations import named
from kiln.torch._compile.bounds import bound_of, largest
from kiln.torch._compile.nodes import (
    aten,
    call,
    converted,
    erase_unused,
    example,
    fake,
)
from kiln.torch._compile.prologues import with_border, with_prologue
from kiln.torch._compile.sensitivity import reason_to_keep
from kiln.torch._compile.site import Site
from kiln.torch._compile.steps import Kind, step_before
from kiln.torch._compile.vectors import Vector
from kiln.torch._compile.views import uncopied
from kiln.torch._fused import Activation, Layer, Quantization

Estimate = Callable[[Layer[Node]], float]  # in microseconds

_E4M3 = torch.float8_e4m3fn
_LARGEST = torch.finfo(_E4M3).max
_LEAST_SCALE = torch.finfo(torch.float32).tiny  # a tensor of zeros mustn't become 0 / 0

# Inductor's kernels, on an H100.
_BYTES_PER_US, _KERNEL_US = 2.6e6, 2.0
_LEAST_GAIN = 0.1  # less isn't worth the rounding


def _scale_for(peak: Node) -> Node:
    return call(aten.clamp_min.default, call(aten.mul.Tensor, peak, 1 / _LARGEST), _LEAST_SCALE)


def _rounded(values: Node, scale: Node | float) -> Node:
    """With no clamp, which would slow the kernel by a quarter: a GPU's conversion saturates."""
    inverse = call(aten.reciprocal.default, scale) if isinstance(scale, Node) else 1 / scale
    return converted(call(aten.mul.Tensor, converted(values, torch.float32), inverse), _E4M3)


def _where_finite(tensor: Node, otherwise: float) -> Node:
    finite = call(aten.lt.Scalar, call(aten.abs.default, tensor), math.inf)
    return call(aten.where.ScalarOther, finite, tensor, otherwise)


def _with_quick_silu(x: Node, dtype: torch.dtype) -> Node:
    """Some versions decompose it with an exact exp, which takes longer than the memory traffic."""
    step = step_before(x, dtype)
    if not step or step.kind is not Kind.FUNCTION or named([step]) != Activation("silu"):
        return x
    wide = converted(step.source, torch.float32)
    return call(aten.mul.Tensor, wide, call(aten.sigmoid.default, wide))


def _in_fp8(layer: Layer[Node], dtype: torch.dtype, bound: Vector | None) -> Layer[Node]:
    # Neither is rounded to 16 bits on the way.
    x, weight = uncopied(layer.x, dtype), uncopied(layer.weight, dtype)
    if bound:
        x, peak = _with_quick_silu(x, dtype), bound.value()
    else:  # an infinity must neither spoil the scale nor saturate unseen
        x, peak = _where_finite(x, math.nan), largest(_where_finite(x, 0.0))
    if isinstance(peak, Node):
        source_scale, number = _scale_for(peak), 1.0
    else:
        source_scale, number = None, max(peak / _LARGEST, _LEAST_SCALE)
    others = [axis for axis in range(fake(weight).dim()) if axis != int(layer.transposed)]
    peaks = call(aten.amax.default, call(aten.abs.default, weight), others, True)
    filter_scale = _scale_for(converted(peaks, torch.float32))
    return dataclasses.replace(
        layer,
        x=_rounded(x, source_scale or number),
        weight=_rounded(weight, filter_scale),
        epilogue=dataclasses.replace(layer.epilogue, alpha=layer.epilogue.alpha * number),
        quantization=Quantization(
            str(dtype).removeprefix("torch."),
            source_scale,
            call(aten.reshape.default, filter_scale, [-1]),
        ),
    )


def _rounding_us(tensor: Node, reads: int) -> float:
    value = fake(tensor)
    moved = (example(value.numel()) or 0) * (reads * value.element_size() + 1)
    return moved / _BYTES_PER_US + (2 * reads - 1) * _KERNEL_US  # a large reduction takes two


def move_to_fp8(site: Site, estimate: Estimate, frozen: bool) -> bool:
    """Says whether it did. The layer must not have its prologue yet."""
    if why := reason_to_keep(site):
        site.why.append(f"not in fp8: {why}")
        return False
    present = set(site.node.graph.nodes)
    wide, bare = with_prologue(site, []), with_border(site)
    bound = bound_of(bare.x, site.dtype)
    narrow = _in_fp8(bare, site.dtype, bound)
    before = estimate(wide)
    after = estimate(narrow) + _rounding_us(bare.x, 1 if bound else 2)
    after += 0 if frozen else _rounding_us(bare.weight, 2)

    if gains := after <= (1 - _LEAST_GAIN) * before:
        site.update(narrow)
        site.precision = f"fp8({'bounded by its norm' if bound else 'measured'})"
    else:
        site.why.append(f"not in fp8: the cost model expects {after:.0f} us, against {before:.0f}")
    # What was only tried would count as a reader.
    erase_unused(*(node for node in site.node.graph.nodes if node not in present))
    return gains
