"""Lets layouts change inside a graph, while everything that can see strides finds eager's."""

import contextlib
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from kiln.torch._compile import inductor
from kiln.torch._fused import Layer, fused_convolution

aten = torch.ops.aten

_SEES_STRIDES = {
    aten.as_strided.default,
    aten.as_strided_scatter.default,
    aten.resize.default,
    aten.resize_as.default,
    aten.sym_stride.int,
    aten.view.dtype,
    aten.view_as_complex.default,
}
_OF_THE_VALUE = "val", "tensor_meta", "unbacked_bindings", "eager_input_vals"
_VIEWS = aten.view.default, aten._unsafe_view.default


def call(graph: fx.Graph, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:  # noqa: ANN401
    """Adds a node, with its fake value."""
    node = graph.call_function(target, args, kwargs)
    node.meta["val"] = inductor.with_fakes(target, *args, **kwargs)
    return node


def viewed(node: fx.Node) -> fx.Node | None:
    """The node that this one is a view of."""
    picks = node.target is operator.getitem and inductor.is_view(node.args[0])
    return node.args[0] if picks or inductor.is_view(node) else None


def readers(node: fx.Node) -> Iterator[fx.Node]:
    """Those of its views too."""
    for user in node.users:
        yield from readers(user) if viewed(user) is node else (user,)


def channels_last_strides(shape: Sequence[int]) -> list[int]:
    strides, step = [0] * len(shape), 1
    for axis in (1, *range(len(shape) - 1, 1, -1), 0):
        strides[axis], step = step, step * shape[axis]
    return strides


def _order(tensor: Tensor) -> list[int]:
    """The axes, outermost first."""
    return sorted(range(tensor.dim()), key=lambda axis: -inductor.hint(tensor.stride(axis)))


def reordered(source: fx.Node, order: Sequence[int]) -> fx.Node:
    """`source` itself if it is dense in that order. Inductor ignores a clone's format, but not the
    strides of the fake tensors."""
    value, graph = source.meta["val"], source.graph
    step = 1
    for axis in reversed(order):
        size, stride = inductor.hint(value.shape[axis]), inductor.hint(value.stride(axis))
        if size > 1 and stride != step:
            break
        step *= size
    else:
        return source
    permuted = call(graph, aten.permute.default, source, list(order))
    copy = call(graph, aten.clone.default, permuted, memory_format=torch.contiguous_format)
    return call(graph, aten.permute.default, copy, [order.index(a) for a in range(len(order))])


def _sees_strides(node: fx.Node) -> bool:
    if node.op == "output" or node.target in _SEES_STRIDES:
        return True
    return not inductor.is_aten(node) and node.target is not operator.getitem


def _pin(tensor: Tensor) -> Tensor:
    """Only a mark, which no rewrite sees through."""
    return tensor


def _drop_idle_restrides(graph: fx.Graph) -> None:
    """Pooling ends with one that changes only the strides of axes of size 1."""
    known = inductor.statically_known_true
    for node in graph.find_nodes(op="call_function", target=aten.as_strided.default):
        old, new = node.args[0].meta["val"], node.meta["val"]
        if old.dim() != new.dim() or not known(old.storage_offset() == new.storage_offset()):
            continue
        axes = zip(old.shape, new.shape, old.stride(), new.stride(), strict=True)
        if all(known(a == b) and (known(a == 1) or known(s == t)) for a, b, s, t in axes):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)


def pin_strides(graph: fx.Graph) -> None:
    """Marks each tensor whose strides or whose views' strides can be seen."""
    _drop_idle_restrides(graph)
    pins: dict[fx.Node, fx.Node] = {}
    for node in list(graph.nodes):
        for seen in node.all_input_nodes if _sees_strides(node) else ():
            user, base = node, seen
            while (source := viewed(base)) is not None:
                user, base = base, source
            value = base.meta.get("val")
            if base.op != "call_function" or base.target is _pin:
                continue
            if not isinstance(value, Tensor) or value.layout != torch.strided or value.dim() < 2:
                continue
            if inductor.free_unbacked_symbols(value):
                continue
            if base not in pins:
                with graph.inserting_after(base):
                    pins[base] = graph.call_function(_pin, (base,))
                pins[base].meta["val"] = value
            user.replace_input_with(base, pins[base])


def _update(node: fx.Node) -> None:
    known = inductor.is_aten(node) or node.target in (operator.getitem, fused_convolution)
    values = [each.meta.get("val") for each in (node, *node.all_input_nodes)]
    if not known or inductor.sizes_depend_on_data(node) or any(v is None for v in values):
        return
    if not isinstance(values[0], (Tensor, list, tuple)) or not node.all_input_nodes:
        return
    # Only a view that has become impossible changes, since Inductor's patterns look for views.
    if node.target in _VIEWS and not inductor.with_fakes(inductor.can_view, *node.args):
        node.update_arg(0, reordered(node.args[0], range(node.args[0].meta["val"].dim())))
    node.meta["val"] = inductor.with_fakes(node.target, *node.args, **node.kwargs)


def _restored(source: fx.Node, old: Tensor) -> fx.Node:
    def strides(tensor: Tensor) -> list[int]:
        return [inductor.hint(stride) for stride in tensor.stride()]

    if strides(source.meta["val"]) == strides(old):
        return source
    source = reordered(source, _order(old))
    # The stride of an axis of size 1 shows too: DistributedDataParallel warns of it.
    axes = zip(old.shape, strides(old), strides(source.meta["val"]), strict=True)
    fixed = all(isinstance(number, int) for number in (*old.shape, *old.stride()))
    if fixed and {size for size, before, now in axes if before != now} == {1}:
        return call(source.graph, aten.as_strided.default, source, [*old.shape], [*old.stride()])
    return source


def settle(graph: fx.Graph) -> None:
    """Follows the new layouts through the graph, and makes each pin a copy or nothing."""
    # A copy that was dropped changes strides too, even before the first layer.
    changed = graph.find_nodes(op="call_function", target=fused_convolution)
    for node in list(graph.nodes):
        with graph.inserting_before(node):
            if node.target is _pin:
                node.replace_all_uses_with(_restored(node.args[0], node.meta["val"]))
                graph.erase_node(node)
            elif changed:
                _update(node)


def reorder_filters(graph: fx.Graph) -> None:
    """The lowering would, but freezing can only fold what the graph states."""
    for node in graph.find_nodes(op="call_function", target=fused_convolution):
        layer = Layer.from_arguments(*node.args[:2])
        if not layer.channels_last:
            continue
        with graph.inserting_before(node):
            for part in filter(None, (layer, layer.second)):
                rank = part.weight.meta["val"].dim()  # type: ignore[attr-defined]
                part.weight = reordered(part.weight, [0, *range(2, rank), 1])  # type: ignore[attr-defined]
        node.update_arg(0, layer.arguments()[0])


@contextlib.contextmanager
def in_place_of(old: fx.Node) -> Iterator[None]:
    """New nodes go before `old` and take its tags, which say what a checkpoint recomputes."""
    mark = old.prev
    with old.graph.inserting_before(old):
        yield
    while (mark := mark.next) is not old:
        mark.meta |= tags(old)


def tags(node: fx.Node) -> dict[str, Any]:
    return {key: value for key, value in node.meta.items() if key not in _OF_THE_VALUE}


def trace(graph: fx.Graph, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:  # noqa: ANN401
    """Adds what Inductor would make of a call on nodes, and gives the nodes of its results."""
    found: list[fx.Node] = []
    fx.map_arg((args, kwargs), found.append)
    inputs = list(dict.fromkeys(found))

    def compute(*values: Any) -> Any:  # noqa: ANN401
        known = dict(zip(inputs, values, strict=True))
        given, named = fx.map_arg((args, kwargs), known.__getitem__)
        return function(*given, **named)

    traced = inductor.with_fakes(make_fx(compute, inductor.select_decomp_table()), *inputs)
    copies = dict(zip(traced.graph.find_nodes(op="placeholder"), inputs, strict=True))
    return graph.graph_copy(traced.graph, copies)


def decompose(graph: fx.Graph, operators: Collection[Any]) -> None:
    """Those that were kept whole for matching become what Inductor would have made of them."""
    for node in [node for node in graph.nodes if node.target in operators]:
        with in_place_of(node):
            results = trace(graph, node.target, *node.args, **node.kwargs)
        if isinstance(results, fx.Node):
            node.replace_all_uses_with(results)
        for item in list(node.users):
            item.replace_all_uses_with(results[item.args[1]])
            graph.erase_node(item)
        graph.erase_node(node)
