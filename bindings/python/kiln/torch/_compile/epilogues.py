"""Moves the scales, shifts, residual and activation that follow a convolution into it."""

from collections.abc import Sequence

from torch.fx import Node

from kiln.torch._compile.activations import expression, named
from kiln.torch._compile.nodes import fake, replace
from kiln.torch._compile.site import Site, describe
from kiln.torch._compile.steps import (
    Kind,
    Step,
    ending_in,
    split_linear,
    step_before,
    steps_after,
)
from kiln.torch._compile.vectors import ZERO, Affine, Vector, weight_and_bias
from kiln.torch._compile.views import viewed
from kiln.torch._fused import Epilogue


def _obstacle(site: Site, taken: Sequence[Step], step: Step) -> str | None:
    """Why the epilogue can't go on with this step."""
    kinds = {each.kind for each in taken}
    if not step.operands:
        return None
    if step.kind is Kind.RESIDUAL:
        if Kind.RESIDUAL in kinds:
            return "a layer has one residual"
        if Kind.FUNCTION in kinds or Kind.VIEW in kinds:
            return "the residual is added after an activation or a view"
        if fake(_residual(site, step.operands[0])[0]).dtype != site.dtype:
            return "the residual has another type"
    elif step.kind is Kind.FUNCTION or Kind.FUNCTION in kinds:
        return "the epilogue's activation has no values for each channel"
    elif step.per_image:
        return "the epilogue has no values for each image"
    elif step.kind is Kind.SCALE and Kind.RESIDUAL in kinds:
        return "the residual can't be scaled for each channel"
    return None if site.can_read(step.operands) else "an operand has to be computed later"


def _residual(site: Site, node: Node) -> tuple[Node, float]:
    """The tensor and its factor."""
    found, factor = (node, 1.0), 1.0
    while (step := step_before(node, site.dtype)) and not step.operands:
        if step.kind not in (Kind.COPY, Kind.SCALE):
            break
        node, factor = step.source, factor * step.affine().scale.factor
        if fake(node).dtype == site.dtype:
            found = node, factor
    return found


def _linear_part(site: Site, steps: Sequence[Step]) -> Epilogue[Node]:
    epilogue: Epilogue[Node] = Epilogue()
    total = weight_and_bias(None, site.layer.epilogue.bias)
    for step in steps:
        if step.kind is Kind.RESIDUAL:
            own, factor, _ = step.terms()
            total = total.then(Affine(Vector(own)))
            epilogue.residual, beta = _residual(site, step.operands[0])
            epilogue.beta = beta * factor
            continue
        affine = step.affine()
        total = total.then(affine)
        if epilogue.residual:
            epilogue.beta *= affine.scale.factor
    scale, shift = total
    epilogue.alpha = scale.factor
    if scale.node:
        epilogue.scale = Vector(1.0, scale.node).tensor(site.channels, site.layer.weight)
    if shift != ZERO:
        epilogue.gamma = shift.factor
        epilogue.bias = Vector(1.0, shift.node).tensor(site.channels, site.layer.weight)
    return epilogue


def _steps(site: Site) -> list[Step]:
    taken: list[Step] = []
    for step in steps_after(site.result("y"), 1, site.dtype):
        if obstacle := _obstacle(site, taken, step):
            site.why.append(f"{describe(step.result)} after it: {obstacle}")
            break
        taken.append(step)
    return ending_in(site.dtype, taken)


def fuse_epilogue(site: Site) -> None:
    steps = _steps(site)
    while steps:
        linear, rest = split_linear(steps)
        if activation := named(rest) or expression(rest, "v", {}, site.dtype):
            break
        steps = ending_in(site.dtype, steps[:-1])
    else:
        return
    site.layer.epilogue = epilogue = _linear_part(site, linear)
    epilogue.activation = activation
    site.update()
    views = [step.result for step in steps if step.kind is Kind.VIEW]
    replace(steps[-1].result, viewed(site.result("y"), views))
