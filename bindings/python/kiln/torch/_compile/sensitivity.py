"""Finds the layers where rounding to fp8 would show most in a model's results."""

import operator
from collections.abc import Callable, Iterable

from torch.fx import Node

from kiln.torch._compile.nodes import (
    FLOATS,
    aten,
    fake,
    is_product,
    is_tensor,
    operation,
    same_sizes,
    shape,
)
from kiln.torch._compile.norms import normalisation
from kiln.torch._compile.site import Site
from kiln.torch._compile.statistics import GROUP_NORM
from kiln.torch._compile.steps import FORMULAS, Kind, step_before
from kiln.torch._compile.vectors import unexpanded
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
    inputs = [n for n in node.all_input_nodes if not is_tensor(n) or fake(n).dtype in FLOATS]
    if operation(node) not in FORMULAS:
        return inputs
    # What is broadcast, such as a norm's weight or a mask, isn't the signal.
    whole = [n for n in inputs if is_tensor(n) and same_sizes(shape(unexpanded(n)), shape(node))]
    return whole or inputs


def _raw_source(site: Site) -> str | None:
    """Its reader rounds the whole signal. After a norm or an activation that is often a branch."""
    x = site.layer.x
    if _reaches(x, _linear_sources, lambda n: is_product(n) or n.target is fused_convolution):
        return "a layer's result"
    if _reaches(x, _linear_sources, lambda n: n.op == "placeholder" and is_tensor(n)):
        return "an input of the graph"
    return None


def reason_to_keep(site: Site) -> str | None:
    """Why the layer should keep its type, whatever it would gain. It has no prologue yet."""
    layer = site.layer
    rows, columns = shape(layer.weight)[:2]
    if (channels := min(rows // layer.groups, columns)) < _FEWEST_CHANNELS:
        return f"one end has {channels} channel{'s' * (channels > 1)} to a group"
    if _is_head(site):
        return "it is a last layer"
    if source := _raw_source(site):
        return f"{source} reaches it through no norm or activation"
    if layer.transposed and layer.groups > 1:
        return "it is transposed, and has groups"
    return None if layer.channels_last else "it runs channels-first"
