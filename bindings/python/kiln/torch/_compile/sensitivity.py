"""Finds the layers where rounding to fp8 would show most in a model's results."""

import operator
from collections.abc import Callable, Iterable

from torch.fx import Node

from kiln.torch._compile.nodes import FLOATS, aten, fake, is_product, is_tensor, shape
from kiln.torch._compile.norms import normalisation
from kiln.torch._compile.site import Site
from kiln.torch._compile.statistics import GROUP_NORM
from kiln.torch._compile.steps import Kind, step_before
from kiln.torch._fused import Activation, fused_convolution

# Stems, heads and depthwise layers have fewer at one end.
_FEWEST_CHANNELS = 32


def _reaches(
    start: Node, neighbours: Callable[[Node], Iterable[Node]], found: Callable[[Node], bool]
) -> bool:
    seen, waiting = {start}, [start]
    while waiting:
        if found(node := waiting.pop()):
            return True
        new = set(neighbours(node)) - seen
        seen |= new
        waiting += new
    return False


def _is_head(site: Site) -> bool:
    layers = fused_convolution, aten.convolution.default
    return not site.layer.epilogue.residual and not _reaches(
        site.node, lambda node: node.users, lambda n: n is not site.node and n.target in layers
    )


def _linear_sources(node: Node) -> list[Node]:
    """What it is a sum or an arrangement of. Nothing if it comes from a norm or an activation."""
    if node.target is operator.getitem and (site := node.args[0].meta.get("kiln_site")):
        epilogue = site.layer.epilogue
        if node.args[1] > 0:
            return []
        if epilogue.activation == Activation():
            return [site.node]
        return [epilogue.residual] if epilogue.residual_after_activation else []
    if GROUP_NORM in node.meta or normalisation(node):
        return []
    if is_tensor(node) and fake(node).dim() > 2:
        step = step_before(node, fake(node).dtype)
        if step and step.kind is not Kind.RESIDUAL:
            return [] if step.kind is Kind.FUNCTION else [step.source]
    return [n for n in node.all_input_nodes if not is_tensor(n) or fake(n).dtype in FLOATS]


def _is_on_main_path(site: Site) -> bool:
    """Such a layer rounds the whole signal. After a norm or an activation it is often a branch."""

    def is_raw(node: Node) -> bool:
        is_input = node.op == "placeholder" and is_tensor(node)
        return is_input or is_product(node) or node.target is fused_convolution

    return _reaches(site.layer.x, _linear_sources, is_raw)


def reason_to_keep(site: Site) -> str | None:
    """Why the layer should keep its type, whatever it would gain. It has no prologue yet."""
    layer = site.layer
    rows, columns = shape(layer.weight)[:2]
    if (channels := min(rows // layer.groups, columns)) < _FEWEST_CHANNELS:
        return f"one end has {channels} channel{'s' * (channels > 1)} to a group"
    if _is_head(site):
        return "it is a last layer"
    if _is_on_main_path(site):
        return "no norm or activation comes before it"
    if layer.transposed and layer.groups > 1:
        return "it is transposed, and has groups"
    return None if layer.channels_last else "it runs channels-first"
