"""Rewrites that take in two convolutions in a row."""

import dataclasses

import torch
from torch.fx import Node

from kiln.torch._compile.nodes import converted, example, fake, same_sizes, shape
from kiln.torch._compile.site import Site, producer
from kiln.torch._compile.views import uncopied
from kiln.torch._fused import Second

# Every thread block of a fused pair reads both filters whole. With more channels in between, or
# with too few pixels to give each SM a tile, that costs more than the tensor that it saves.
_WIDEST_MIDDLE = 128
_FEWEST_PIXELS = 16384


def _has_one_pixel(node: Node) -> bool:
    return same_sizes(shape(node)[2:], [1] * (fake(node).dim() - 2))


def _is_plain(site: Site) -> bool:
    layer = site.layer
    parts = layer.prologue, layer.upsample, layer.second, layer.channel_norm, layer.statistics
    return (
        not any(parts)
        and not (layer.transposed or layer.quantization)
        and layer.groups == 1
        and layer.padding == "zeros"
    )


def widen_gate(site: Site, frozen: bool) -> None:
    """Runs a layer on pooled values in f32, where its filter is to be had in f32 at no cost.

    In a squeeze-and-excitation gate the means come in f32 and the next prologue wants f32, so this
    saves a kernel at each end.
    """
    layer, dtype = site.layer, site.dtype
    x, weight = uncopied(layer.x), uncopied(layer.weight)
    if dtype == torch.float32 or fake(x).dtype != torch.float32:
        return
    if not _has_one_pixel(x) or not _has_one_pixel(weight) or any(layer.pad_low + layer.pad_high):
        return
    free = fake(weight).dtype == torch.float32 or (frozen and weight.op != "call_function")
    if not free or not _is_plain(site) or layer.epilogue.residual:
        return
    y = site.result("y")
    readers = list(y.users)
    layer.x, layer.weight = x, converted(weight, torch.float32)
    site.update()
    rounded = converted(y, dtype)
    for reader in readers:
        reader.replace_input_with(y, rounded)


def fuse_pair(second: Site) -> None:
    """Has a 1x1 layer take over the layer before it."""
    layer = second.layer
    first = producer(layer.x)
    if not first or not (_is_plain(first) and _is_plain(second)) or first.layer.epilogue.residual:
        return
    pointwise = _has_one_pixel(layer.weight) and max(layer.stride) == 1
    if not pointwise or any(layer.pad_low + layer.pad_high):
        return
    if len(layer.x.users) > 1 or layer.epilogue.residual is layer.x:
        return
    pixels = (example(fake(layer.x).numel()) or 0) // first.channels
    fuses = (
        second.dtype != torch.float32
        and first.channels <= _WIDEST_MIDDLE
        and pixels >= _FEWEST_PIXELS
    )
    # Layers of one pixel gain by being one call from the host.
    if not fuses and not _has_one_pixel(layer.x):
        return
    second.update(dataclasses.replace(first.layer, second=Second(layer.weight, layer.epilogue)))
