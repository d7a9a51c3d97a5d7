"""Moves the crops, scales, shifts, residual and activation that follow a convolution into it."""

from collections.abc import Sequence

from torch.fx import Node

from kiln.torch._compile.activations import expression, named
from kiln.torch._compile.nodes import argument, equal, example, fake, operation, replace, shape
from kiln.torch._compile.site import Site
from kiln.torch._compile.steps import (
    Kind,
    Step,
    composed,
    ending_in,
    split_linear,
    step_before,
    steps_after,
    views_in,
)
from kiln.torch._compile.vectors import ZERO, Vector, weight_and_bias
from kiln.torch._compile.views import can_undo, unviewed, viewed
from kiln.torch._fused import Epilogue


def _obstacle(site: Site, taken: Sequence[Step], step: Step) -> str | None:
    """Why the epilogue can't go on with this step."""
    kinds = [each.kind for each in taken]
    activated = Kind.FUNCTION in kinds
    if step.kind in (Kind.COPY, Kind.VIEW):
        return None
    if activated and Kind.RESIDUAL in kinds[kinds.index(Kind.FUNCTION) :]:
        return "nothing can follow a residual that follows the activation"
    if not step.operands:
        return None
    if step.kind is Kind.RESIDUAL:
        if Kind.RESIDUAL in kinds:
            return "a layer has one residual"
        if activated and step.terms()[0] != 1:
            return "the activation can't be subtracted"
        if not all(map(can_undo, views_in(taken))):
            return "the residual would need a view with symbolic sizes"
        if fake(_residual(site, step.operands[0])[0]).dtype != site.dtype:
            return "the residual has another type"
    elif activated or step.kind is Kind.FUNCTION:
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
        # A tensor that others read is stored anyway, and its source may not be.
        stored = len(node.users) > 1 and fake(node).dtype == site.dtype
        if stored or step.kind not in (Kind.COPY, Kind.SCALE):
            break
        node, factor = step.source, factor * step.affine().scale.factor
        if fake(node).dtype == site.dtype:
            found = node, factor
    return found


def _epilogue(site: Site, steps: Sequence[Step]) -> Epilogue[Node] | None:
    linear, rest = split_linear(steps)
    function = [step for step in rest if step.kind is not Kind.RESIDUAL]
    activation = named(function) or expression(function, "v", {}, site.dtype)
    if not activation:
        return None
    epilogue: Epilogue[Node] = Epilogue(activation=activation)
    scale, shift = weight_and_bias(None, site.layer.epilogue.bias).then(composed(linear))
    epilogue.alpha = scale.factor
    if scale.node:
        epilogue.scale = Vector(1.0, scale.node).tensor(site.channels, site.layer.weight)
    if shift != ZERO:
        epilogue.gamma = shift.factor
        epilogue.bias = Vector(1.0, shift.node).tensor(site.channels, site.layer.weight)
    for index, step in enumerate(steps):
        if step.kind is Kind.RESIDUAL:
            residual, factor = _residual(site, step.operands[0])
            epilogue.residual = unviewed(residual, views_in(steps[:index]))
            epilogue.beta = factor * step.terms()[1] * composed(linear[index + 1 :]).scale.factor
            epilogue.residual_after_activation = index >= len(linear)
    return epilogue


def _steps(site: Site) -> list[Step]:
    taken: list[Step] = []
    for step in steps_after(site.result("y"), 1, site.dtype):
        if obstacle := _obstacle(site, taken, step):
            site.why.append(f"{operation(step.result)} after it: {obstacle}")
            break
        taken.append(step)
    return ending_in(site.dtype, taken)


def fuse_epilogue(site: Site) -> None:
    steps = _steps(site)
    while steps and not (epilogue := _epilogue(site, steps)):
        steps = ending_in(site.dtype, steps[:-1])
    if not steps or not epilogue:
        return
    site.layer.epilogue = epilogue
    site.update()
    replace(steps[-1].result, viewed(site.result("y"), views_in(steps)))


def _crop(node: Node) -> tuple[int, int, int] | None:
    """The spatial axis of a slice, and how many pixels it drops at each end."""
    if operation(node) != "slice" or argument(node, 4, "step", 1) != 1:
        return None
    dim, first = argument(node, 1, "dim", 0) % fake(node).dim(), argument(node, 2, "start") or 0
    dropped = shape(node.args[0])[dim] - shape(node)[dim]
    total = example(dropped)
    if dim < 2 or not isinstance(first, int) or first < 0 or not example(shape(node)[dim]):
        return None
    return (dim - 2, first, total - first) if total and equal(dropped, total) else None


def fuse_crops(site: Site) -> None:
    """Pixels that a causal layer drops again are never computed."""
    while len((y := site.result("y")).users) == 1 and (crop := _crop(next(iter(y.users)))):
        layer, (axis, first, last) = site.layer, crop
        low, high = list(layer.pad_low), list(layer.pad_high)
        each = 1 if layer.transposed else -layer.stride[axis]
        low[axis] += first * each
        high[axis] += last * each
        if min(low + high) < 0:
            return
        layer.pad_low, layer.pad_high = tuple(low), tuple(high)
        site.update()
        replace(next(iter(y.users)), y)
