"""Chooses each layer's layout from the layers around it."""

from collections.abc import Collection

import torch
from torch.fx import Graph, Node

from kiln.torch._compile.nodes import equal, fake, is_tensor, shape

# Past this many taps, the algorithms for long filters take over, and they read along a row.
_LONGEST_SHORT_FILTER = 64


def _with_neighbours(graph: Graph, convolutions: Collection[Node]) -> set[Node]:
    """Those that pass images to another or get them from one. A matrix product ends an image."""
    upstream: dict[Node, set[Node]] = {}
    found: set[Node] = set()
    for node in graph.nodes:
        before = set().union(*(upstream.get(each, ()) for each in node.all_input_nodes))
        if node in convolutions:
            found |= before | {node} if before else set()
            upstream[node] = {node}
        elif not is_tensor(node) or fake(node).dim() > 2:
            upstream[node] = before
    return found


def _is_channels_last(node: Node) -> bool:
    return equal(fake(node).stride(1), 1) and not equal(shape(node)[1], 1)


def _has_long_filter(convolution: Node) -> bool:
    weight, transposed = convolution.args[1], convolution.args[6]
    _, channels, *taps = shape(weight)
    if transposed or fake(weight).dtype != torch.float32:
        return False
    return len(taps) == 1 and channels == 1 and taps[0] > _LONGEST_SHORT_FILTER


def channels_last_layers(graph: Graph, convolutions: Collection[Node]) -> set[Node]:
    """That layout is faster, but not by the two copies that it would cost a lone layer."""
    linked = {node for node in _with_neighbours(graph, convolutions) if not _has_long_filter(node)}
    return linked | {
        node for node in convolutions if _is_channels_last(node) or _is_channels_last(node.args[0])
    }
