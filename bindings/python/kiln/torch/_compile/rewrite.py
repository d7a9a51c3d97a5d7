"""Turns the convolutions of an inference graph into Kiln's operator, with all that it can fuse.

steps.py, activations.py, norms.py and borders.py only recognise what a graph computes. The files
whose functions are called here move what those find into a Site.
"""

from collections.abc import Callable

from torch.fx import Graph, Node

from kiln.torch._compile.channel_norms import fuse_channel_norm, normalise_in_place
from kiln.torch._compile.epilogues import fuse_crops, fuse_epilogue
from kiln.torch._compile.inductor import is_erased
from kiln.torch._compile.neighbours import channels_last_layers
from kiln.torch._compile.nodes import FLOATS, aten, equal, example, fake, shape
from kiln.torch._compile.norms import KEPT_WHOLE
from kiln.torch._compile.pairs import fuse_pair, widen_gate
from kiln.torch._compile.precision import Estimate, move_to_fp8
from kiln.torch._compile.prologues import fuse_prologue
from kiln.torch._compile.site import Note, Site, layer_name
from kiln.torch._compile.sizes import detach_sizes
from kiln.torch._compile.statistics import GROUP_NORM, expand_group_norm, take_mean
from kiln.torch._compile.views import drop_round_trips

__all__ = ["KEPT_WHOLE", "Note", "rewrite"]


def _unsuited(convolution: Node) -> str | None:
    x, weight = convolution.args[:2]
    if fake(x).dtype not in FLOATS:
        return f"layers in {fake(x).dtype} aren't fused"
    if not all(map(example, shape(x))):
        return "its input is empty, or has a size that depends on data"
    if not all(equal(size, example(size)) for size in shape(weight)):
        return "its filter's shape is symbolic"
    return None


def rewrite(
    graph: Graph,
    refusal: Callable[[Node], str | None],
    frozen: bool = False,
    fp8: Estimate | None = None,
) -> list[Note]:
    """Gives a note for each convolution. Those for which `refusal` gives a reason stay as they are.

    `frozen` says that whatever follows from the weights alone will be computed only once. With
    `fp8`, the layers that it expects to gain move to that type. The operators' results may have new
    strides, which the caller must follow through the graph.
    """
    graph.eliminate_dead_code()
    convolutions = graph.find_nodes(op="call_function", target=aten.convolution.default)
    reasons = {node: refusal(node) or _unsuited(node) for node in sorted(convolutions)}
    refused = [Note(layer_name(node), "", why) for node, why in reasons.items() if why]
    if all(reasons.values()):
        return refused
    # torch.export leaves these checks, which have passed by now, and which would count as readers.
    for check in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(check)
    detach_sizes(graph)
    drop_round_trips(graph)
    taken = dict.fromkeys(node for node, why in reasons.items() if not why)
    channels_last = channels_last_layers(graph, taken)
    sites = [Site(node, node in channels_last) for node in taken]

    # Where two branches are added, the later one takes the other as its residual.
    for site in reversed(sites):
        fuse_crops(site)
        fuse_epilogue(site)
    for each_node in (fuse_channel_norm, expand_group_norm, take_mean):
        for node in list(graph.nodes):
            if not is_erased(node):
                each_node(node)
    for site in sites:
        widen_gate(site, frozen)
        if not (fp8 and move_to_fp8(site, fp8, frozen)):
            fuse_prologue(site)
    for site in sites:
        normalise_in_place(site)
        fuse_pair(site)

    graph.eliminate_dead_code()
    for site in sites:
        site.node.meta.pop("kiln_site")
    for node in graph.nodes:
        node.meta.pop(GROUP_NORM, None)
    return [site.note() for site in sites] + refused
