"""Has a convolution normalise its own output across channels."""

import math
from collections.abc import Iterable

from torch.fx import Node

from kiln.torch._compile.activations import named
from kiln.torch._compile.nodes import fake, replace
from kiln.torch._compile.norms import Spread, normalisation
from kiln.torch._compile.site import Site, producer
from kiln.torch._compile.steps import (
    Kind,
    Step,
    composed,
    ending_in,
    split_linear,
    steps_after,
    views_in,
)
from kiln.torch._compile.vectors import ONE, ZERO, Affine, Vector
from kiln.torch._compile.views import origin, viewed
from kiln.torch._fused import ChannelNorm


def _steps(site: Site, steps: Iterable[Step]) -> list[Step]:
    """Those that the norm's weight, bias and activation can stand for."""
    taken: list[Step] = []
    for step in steps:
        if step.kind is Kind.RESIDUAL or step.per_image or not site.can_read(step.operands):
            break
        taken.append(step)
    taken = ending_in(site.dtype, taken)
    while not named(split_linear(taken)[1]):
        taken = ending_in(site.dtype, taken[:-1])
    return taken


def _formula(spread: Spread, channels: int) -> tuple[str, float, float] | None:
    """The library's norm, its epsilon, and the factor that makes it this one."""
    if not spread.floor:
        return "layer" if spread.centred else "rms", spread.epsilon, spread.gain
    if spread.centred or spread.epsilon:
        return None
    return "l2", math.sqrt(spread.floor * channels), spread.gain * math.sqrt(channels)


def fuse_channel_norm(node: Node) -> None:
    """Does nothing unless the node is such a norm, of a layer's output."""
    if not (spread := normalisation(node)):
        return
    source = origin(spread.source)
    site, axis = producer(source.node), source.axis(1)
    if not site or axis is None or spread.axes != {axis}:
        return
    formula = _formula(spread, site.channels)
    steps = _steps(site, steps_after(node, axis, site.dtype))
    result = steps[-1].result if steps else node
    if site.layer.channel_norm or not formula or fake(result).dtype != site.dtype:
        site.why.append("a channel norm after it: only one, in the layer's type, can be fused")
        return
    norm, site.layer.epsilon, gain = formula
    linear, rest = split_linear(steps)
    scale, shift = Affine(Vector(gain)).then(composed(linear))
    # A factor that differs from 1 only by rounding isn't worth a kernel.
    scale = Vector(1.0, scale.node) if math.isclose(scale.factor, 1) else scale
    activation = named(rest)
    assert activation
    site.layer.channel_norm = ChannelNorm(
        norm,
        None if scale == ONE else scale.tensor(site.channels, site.layer.weight),
        None if shift == ZERO else shift.tensor(site.channels, site.layer.weight),
        activation,
    )
    site.update()
    replace(result, viewed(site.result("normalized"), [*source.views, *views_in(steps)]))


def normalise_in_place(site: Site) -> None:
    """If nothing reads the output before its norm."""
    if site.layer.channel_norm and not site.layer.statistics and not site.has_readers("y"):
        site.layer.channel_norm.in_place = True
        site.update()
