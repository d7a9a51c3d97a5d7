"""Restates the backward pass of a channels-last max pooling so that its loads are contiguous.

Inductor's own form works out each window's place for every element, and loads through that. Here
the pixels are taken a stride at a time, so the windows that cover them are plain shifts.
"""

import itertools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph

from kiln.torch._compile import layouts
from kiln.torch._compile.nodes import aten, fake, operation, replace, shape

_MOST_WINDOWS = 9  # over one pixel, since each is unrolled


def _shifts(size: int, stride: int, padding: int) -> range:
    """From a stride's own window to those that cover any of its pixels."""
    return range(-((size - 1 - padding) // stride), (stride - 1 + padding) // stride + 1)


def _gradient(
    pooled: Tensor,
    offsets: Tensor,
    image: Sequence[int],
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
) -> Tensor:
    """`offsets` has the place of each maximum in its window, counted row by row."""
    rows, columns = (size // step for size, step in zip(image, stride, strict=True))

    def shifted(x: Tensor, down: int, right: int) -> Tensor:
        ends = -right, columns - x.shape[3] + right, -down, rows - x.shape[2] + down
        return F.pad(x.permute(0, 2, 3, 1), (0, 0, *ends))[:, :, None, :, None]

    def taps(axis: int, shift: int) -> tuple[Tensor, Tensor]:
        tap = torch.arange(stride[axis], dtype=torch.int32, device=pooled.device)
        tap = (tap + padding[axis] - shift * stride[axis]).reshape(-1, *[1] * (3 - 2 * axis))
        return tap, (tap >= 0) & (tap < window[axis])

    wide, terms = pooled.to(torch.promote_types(pooled.dtype, torch.float32)), []
    for down, right in itertools.product(*map(_shifts, window, stride, padding)):
        (row, has_row), (column, has_column) = taps(0, down), taps(1, right)
        place = torch.where(has_row & has_column, row * window[1] + column, -1)
        is_maximum = shifted(offsets, down, right) == place
        terms.append(torch.where(is_maximum, shifted(wide, down, right), 0))
    total = sum(terms[1:], terms[0]).to(pooled.dtype).contiguous().flatten(3, 4).flatten(1, 2)
    return total.permute(0, 3, 1, 2)


def restate_max_pools(graph: Graph) -> None:
    target = aten.max_pool2d_with_indices_backward.default
    for node in graph.find_nodes(op="call_function", target=target):
        pooled, *_, indices = node.args
        if operation(indices) != "_low_memory_max_pool_offsets_to_indices":
            continue
        offsets, window, image, stride, padding, dilation = indices.args
        numbers = *window, *stride, *padding, *shape(node)[1:], *fake(node).stride()
        if fake(node).dim() != 4 or not all(isinstance(number, int) for number in numbers):
            continue
        windows = math.prod(map(len, map(_shifts, window, stride, padding)))
        if fake(node).stride(1) != 1 or set(dilation) != {1} or windows > _MOST_WINDOWS:
            continue
        axes = zip(image, window, stride, strict=True)
        if any(size % step or size < taps for size, taps, step in axes):
            continue
        with layouts.in_place_of(node):
            new = layouts.trace(graph, _gradient, pooled, offsets, image, window, stride, padding)
        replace(node, new)
