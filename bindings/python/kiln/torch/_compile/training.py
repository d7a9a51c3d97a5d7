"""Moves the convolutions of a graph with gradients to Kiln, with only a bias fused."""

import dataclasses
import operator
from collections.abc import Sequence

import torch
from torch import fx

from kiln.torch import _private
from kiln.torch._compile.layouts import call
from kiln.torch._compile.trust import doubt_about, plain_layer
from kiln.torch._fused import Layer, fused_convolution
from kiln.torch._report import Fusion

aten = torch.ops.aten


def has_gradients(graph: fx.Graph) -> bool:
    """Whether it is a forward and a backward graph in one."""
    return any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder"))


def _layer(x: fx.Node, weight: fx.Node, window: Sequence[object]) -> Layer[fx.Node] | None:
    """As in Inductor, only 2-D layers become channels-last, since the norms here aren't fused."""
    layer = plain_layer(x, weight, window)
    if layer and weight.meta["val"].dim() != 4:
        formats = {_private.suggest_memory_format(node.meta["val"]) for node in (x, weight)}
        layer.channels_last = formats != {torch.contiguous_format}
    return layer


def _replace(old: fx.Node, layer: Layer[fx.Node], shape_of: fx.Node | None = None) -> None:
    graph, shape = old.graph, None
    with graph.inserting_before(old):
        if shape_of is not None:
            shape = [
                size if isinstance(size, int) else call(graph, aten.sym_size.int, shape_of, axis)
                for axis, size in enumerate(shape_of.meta["val"].shape)
            ]
        results = call(graph, fused_convolution, *layer.arguments(), shape)
        result = call(graph, operator.getitem, results, 0)
    for new in (results, result):  # the partitioner's tags, such as those of checkpointing
        new.meta = old.meta | new.meta
    old.replace_all_uses_with(result)
    graph.erase_node(old)


def _note(weight: fx.Node, what: str, fused: str, doubt: str | None) -> Fusion:
    shape = "x".join(map(str, weight.meta["val"].shape))
    why = f"left to PyTorch: {doubt}" if doubt else "a graph with gradients isn't fused"
    return Fusion(f"{shape} {what}", "" if doubt else fused, why)


def _move_forward(node: fx.Node) -> Fusion:
    x, weight, bias, *window = node.args
    layer = _layer(x, weight, window)
    doubt = doubt_about(layer, node.meta["val"])
    if layer and not doubt:
        layer.epilogue.bias = bias
        _replace(node, layer)
    return _note(weight, "forward", "" if bias is None else "bias", doubt)


def _move_backward(node: fx.Node) -> Sequence[Fusion]:
    grad, x, weight, _, *window, mask = node.args
    forward, mask, notes = _layer(x, weight, window), list(mask), []
    for item in list(node.users):
        index, layer = item.args[1], None
        if index == 2 or not mask[index]:
            continue
        if forward and index == 0:
            layer = dataclasses.replace(forward, x=grad, transposed=not forward.transposed)
        elif forward:
            first, second = (grad, x) if forward.transposed else (x, grad)
            layer = dataclasses.replace(forward, x=first, weight=second, filter_gradient=True)
        doubt = doubt_about(layer, item.meta["val"])
        if layer and not doubt:
            _replace(item, layer, (x, weight)[index])
            mask[index] = False
        notes.append(_note(weight, ("data gradient", "filter gradient")[index], "", doubt))
    node.update_arg(len(node.args) - 1, mask)
    return notes


def move_convolutions(graph: fx.Graph) -> list[Fusion]:
    notes = []
    for node in list(graph.nodes):
        if node.target is aten.convolution.default:
            notes.append(_move_forward(node))
        elif node.target is aten.convolution_backward.default:
            notes += _move_backward(node)
            if not node.users:
                graph.erase_node(node)
    return notes
