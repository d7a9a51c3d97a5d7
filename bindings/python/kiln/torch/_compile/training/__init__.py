"""Turns the convolutions of a graph with gradients into Kiln's operator, with all that it can fuse.

The graph holds the forward and the backward pass. Inductor's partitioner splits it afterwards, and
decides what is saved between them.
"""

from torch.fx import Graph, Node

from kiln.torch._compile import layouts
from kiln.torch._compile.nodes import equal, fake, shape
from kiln.torch._compile.sizes import detach_sizes
from kiln.torch._compile.training import activations, batches, fusions, linears, norms, pooling
from kiln.torch._compile.training.edits import drop_copies
from kiln.torch._compile.training.passes import FILTER_GRADIENT, FORWARD, Passes
from kiln.torch._fused import fused_convolution
from kiln.torch._report import Fusion

KEPT_WHOLE = frozenset(norms.OPERATORS | activations.OPERATORS)


def has_gradients(graph: Graph) -> bool:
    """Whether it is a forward and a backward graph in one."""
    return any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder"))


def rewrite(graph: Graph) -> list[Fusion]:
    """Gives a note for each pass. The caller must follow the new strides through the graph."""
    detach_sizes(graph)
    graph.eliminate_dead_code()
    passes = Passes(graph)
    if not passes.taken:
        return passes.notes()
    drop_copies(graph)
    linears.restate_data_gradients(graph, passes)
    graph.eliminate_dead_code()

    # Where two results are added, the later one takes the other as its residual.
    for site in reversed(passes.taken):
        if site.kind != FILTER_GRADIENT:
            fusions.fuse_residual(site)
    for site in passes.of_kind(FORWARD):
        fusions.fuse_activation(site)
    restated = [
        norms.restate_forward(norm, passes.producer(norm.raw))
        for node in list(graph.nodes)
        if (norm := norms.match(node))
    ]
    gradients = [site for site in passes.taken if site.takes_derivative()]
    for site in gradients:
        fusions.fuse_derivative(site, restated)
    for forward in restated:
        fusions.recompute_slope(forward)
        norms.restate_backward(forward, None)
    for site in gradients:
        fusions.fuse_bias_sums(site)

    detach_sizes(graph)
    graph.eliminate_dead_code()
    return passes.notes()


def _share_copies(graph: Graph) -> None:
    """The passes that read a channels-first tensor get one copy, which is then the one saved."""
    copies: dict[Node, Node] = {}
    for node in sorted(graph.find_nodes(op="call_function", target=fused_convolution)):
        for tensor in node.args[0]:
            rank = fake(tensor).dim()
            if rank < 3 or equal(fake(tensor).stride(1), 1) or equal(shape(tensor)[1], 1):
                continue
            if tensor not in copies:
                with layouts.in_place_of(node):
                    copies[tensor] = layouts.reordered(tensor, [0, *range(2, rank), 1])
            node.replace_input_with(tensor, copies[tensor])


def finish(graph: Graph) -> None:
    """Call it once the graph has its final strides and operators."""
    _share_copies(graph)
    batches.gather_casts(graph)
    batches.gather_buffer_updates(graph)
    pooling.restate_max_pools(graph)
