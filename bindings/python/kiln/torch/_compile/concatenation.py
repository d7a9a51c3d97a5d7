"""Has fused layers write straight into their slices of a concatenation.

Inductor does that only for a buffer whose strides are still open when it meets the concatenation.
Here a result has the strides of its slice from the start, so anything else may read it too.
"""

import operator
from collections.abc import Sequence

import torch
from torch import fx

from kiln.torch._compile import inductor
from kiln.torch._compile.inductor import Buffer
from kiln.torch._compile.layouts import channels_last_strides, readers
from kiln.torch._fused import Layer, fused_convolution

aten = torch.ops.aten

_VECTOR_BYTES = 16  # the fast kernels need each pixel to start at a multiple of this
_SPLITS = aten.split.Tensor, aten.split_with_sizes.default


def _axis(node: fx.Node, place: int, rank: int) -> int:
    return int(node.args[place] if len(node.args) > place else node.kwargs.get("dim", 0)) % rank


def _rejoined(parts: Sequence[fx.Node], axis: int) -> list[fx.Node]:
    """Where all the chunks of a tensor follow each other, the tensor takes their place."""
    joined: list[fx.Node] = []
    for part in parts:
        joined.append(part)
        split = part.args[0] if part.target is operator.getitem else None
        if split is None or split.target not in _SPLITS:
            continue
        count = len(split.meta["val"])
        chunks = [each.args for each in joined[-count:] if each.target is operator.getitem]
        along = _axis(split, 2, part.meta["val"].dim()) == axis
        if along and chunks == [(split, index) for index in range(count)]:
            joined[-count:] = [split.args[0]]
    return joined


def _is_layer_result(node: fx.Node) -> bool:
    return node.target is operator.getitem and node.args[0].target is fused_convolution


class Concatenation:
    def __init__(self, node: fx.Node) -> None:
        self.node, self.value = node, node.meta["val"]
        self.axis = _axis(node, 1, self.value.dim())
        self.parts = _rejoined(node.args[0], self.axis)
        self.bounds = [0]
        for part in self.parts:
            self.bounds.append(self.bounds[-1] + part.meta["val"].shape[self.axis])
        self.strides = channels_last_strides(self.value.shape)
        self.claimed: set[int] = set()

    def has_room_for(self, index: int) -> bool:
        part, shape, known = self.parts[index], self.value.shape, inductor.statically_known_true
        if not _is_layer_result(part):
            return False
        layer = Layer.from_arguments(*part.args[0].args[:2])
        if not layer.channels_last or layer.filter_gradient or layer.derivative:
            return False
        # A layer's two outputs share their strides, so neither may have gaps.
        outer = (0, *range(2, len(shape) if self.axis == 1 else self.axis)) if self.axis else ()
        if "normalized" in layer.results() and not all(known(shape[a] == 1) for a in outer):
            return False
        channels = (shape[1], self.bounds[index] if self.axis == 1 else 0)
        return all(known(c * self.value.element_size() % _VECTOR_BYTES == 0) for c in channels)


@inductor.as_target
def _lower(parts: Sequence[Buffer], axis: int) -> Buffer:
    own: Concatenation = inductor.current_node().meta["kiln_concatenation"]
    if not own.claimed:
        return inductor.lowerings[aten.cat.default](parts, axis)
    layout = inductor.fixed_layout(own.value, own.strides)
    return inductor.concatenate(layout, axis, own.bounds, parts, own.claimed)


def plan_concatenations(graph: fx.Graph) -> None:
    if inductor.may_be_partitioned(graph):
        return  # each partition would allocate a whole of its own
    for node in graph.find_nodes(op="call_function", target=aten.cat.default):
        values = [each.meta["val"] for each in (node, *node.all_input_nodes)]
        if inductor.free_unbacked_symbols(values) or len({(v.dim(), v.dtype) for v in values}) > 1:
            continue
        if values[0].dim() < 3:
            continue
        own = Concatenation(node)
        free = [
            index
            for index, part in enumerate(own.parts)
            if own.has_room_for(index) and "kiln_slice" not in part.meta
        ]
        # Inductor's own readers would take the other parts from where they are.
        in_memory = any(reader.target is fused_convolution for reader in readers(node))
        if not free or not (in_memory or len(free) == len(own.parts)):
            continue
        for index in free:
            own.parts[index].meta.setdefault("kiln_slice", (own, index))
        node.target, node.args, node.kwargs = _lower, (own.parts, own.axis), {}
        node.meta["kiln_concatenation"] = own


def claim_slice(results: fx.Node, index: int) -> Sequence[int] | None:
    """The strides of the slice that a layer's result goes into, if there is one."""
    for part in results.users:
        if part.args[1] != index or "kiln_slice" not in part.meta:
            continue
        own, place = part.meta["kiln_slice"]
        # This is asked last, since Inductor's final passes make some operators work in place.
        shared = any(map(inductor.may_mutate, (*readers(part), *readers(own.node))))
        if not shared and all(reader.op != "output" for reader in readers(part)):
            own.claimed.add(place)
            return own.strides
    return None
