"""Gathers small copies, to each of which Inductor would give a kernel, into one foreach."""

import operator
from collections.abc import Sequence

from torch.fx import Graph, Node

from kiln.torch._compile import layouts
from kiln.torch._compile.nodes import aten, equal, fake, operation, prims, shape
from kiln.torch._compile.training.edits import PRODUCTS
from kiln.torch._compile.training.norms import RUNNING
from kiln.torch._fused import fused_convolution


def _copied(graph: Graph, likes: Sequence[Node], sources: Sequence[Node]) -> list[Node]:
    together = layouts.call(graph, aten._foreach_copy.default, list(likes), list(sources))
    return [layouts.call(graph, operator.getitem, together, i) for i in range(len(sources))]


def _updates_norm(update: Node) -> bool:
    """Of the buffers, a running statistic reads only its own, so these can run in any order.

    Every warp of a foreach kernel would update a buffer of one element, and they would race.
    """
    buffer, value = update.args[:2]
    is_forward = update.meta.get("partitioner_tag") == "must_be_in_forward"
    return is_forward and RUNNING in value.meta and not equal(fake(buffer).numel(), 1)


def gather_buffer_updates(graph: Graph) -> None:
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    updates = sorted(filter(_updates_norm, copies))
    if not updates or max(node.args[1] for node in updates) > updates[0]:
        return
    buffers, values = ([node.args[side] for node in updates] for side in (0, 1))
    with graph.inserting_before(updates[0]):
        for node, value in zip(updates, _copied(graph, buffers, values), strict=True):
            node.update_arg(1, value)


def _is_parameter_cast(cast: Node) -> bool:
    """As autocast makes them. It has a kernel of its own, since only layers read it."""
    source, readers = cast.args[0], list(layouts.readers(cast))
    is_forward = cast.meta.get("partitioner_tag") == "is_forward" and "recompute" not in cast.meta
    is_fixed = all(isinstance(size, int) for size in shape(cast))
    for_layers = all(r.target is fused_convolution or operation(r) in PRODUCTS for r in readers)
    alike = is_fixed and fake(source).stride() == fake(cast).stride()
    return source.op == "placeholder" and is_forward and alike and for_layers


def gather_casts(graph: Graph) -> None:
    conversions = graph.find_nodes(op="call_function", target=prims.convert_element_type.default)
    casts = sorted(filter(_is_parameter_cast, conversions))
    if len(casts) < 2:
        return
    # The old casts only give the types, so Inductor never computes them.
    readers = [list(cast.users) for cast in casts]
    start = next(node for node in graph.nodes if node.op != "placeholder" and node not in casts)
    for cast in casts:
        start.prepend(cast)
    with graph.inserting_before(start):
        news = _copied(graph, casts, [cast.args[0] for cast in casts])
    for cast, users, new in zip(casts, readers, news, strict=True):
        for user in users:
            user.replace_input_with(cast, new)
