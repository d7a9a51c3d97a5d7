"""Takes means and variances over an image from the convolution that makes it.

A group or instance norm becomes a * x + b, which the next convolution can take as its prologue.
"""

import math
import operator
from typing import NamedTuple

import torch
from torch.fx import Node

from kiln.torch._compile.nodes import (
    argument,
    aten,
    call,
    converted,
    equal,
    fake,
    operation,
    replace,
    shape,
)
from kiln.torch._compile.norms import GroupNorm, group_norm, reduction
from kiln.torch._compile.site import Site, producer
from kiln.torch._compile.steps import Kind, step_before
from kiln.torch._compile.vectors import ZERO, Affine, Vector, weight_and_bias
from kiln.torch._compile.views import origin, uncopied
from kiln.torch._fused import Statistics

GROUP_NORM = "kiln_group_norm"  # while a graph is rewritten, the norm that a node's sum stands for


class Moments(NamedTuple):
    """Each is (N, C), in f32."""

    mean: Node
    variance: Node


def _producer(x: Node) -> Site | None:
    """The layer whose images and channels x has, however its pixels are arranged."""
    source = origin(x)
    return producer(source.node) if (source.axis(0), source.axis(1)) == (0, 1) else None


def _layer_moments(site: Site) -> Moments:
    if not site.layer.statistics:
        site.layer.statistics = Statistics("image")
        site.update()
    return Moments(site.result("mean"), site.result("variance"))


def _moments(x: Node) -> Moments:
    """Avoids reading x, which may then never be stored."""
    if site := _producer(x):
        return _layer_moments(site)
    step = step_before(x, fake(x).dtype)
    if step and step.kind in (Kind.COPY, Kind.SCALE, Kind.SHIFT):
        (mean, variance), (scale, shift) = _moments(step.source), step.affine()
        moved = Vector(1.0, mean).times(scale).plus(shift)
        return Moments(moved.value(), Vector(1.0, variance).times(scale).times(scale).value())
    if operation(x) == "cat" and argument(x, 1, "dim", 0) % fake(x).dim() == 1:
        parts = x.args[0]
        if any(map(_producer, parts)) and all(fake(p).dim() == fake(x).dim() for p in parts):
            columns = zip(*map(_moments, parts), strict=True)
            return Moments(*(call(aten.cat.default, list(column), 1) for column in columns))
    variance, mean = _var_mean(converted(x, torch.float32), list(range(2, fake(x).dim())))
    return Moments(mean, variance)


def _var_mean(x: Node, axes: list[int], keepdim: bool = False) -> tuple[Node, Node]:
    both = call(aten.var_mean.correction, x, axes, correction=0, keepdim=keepdim)
    return call(operator.getitem, both, 0), call(operator.getitem, both, 1)


def _standardising(moments: Moments, groups: int, epsilon: float) -> Affine:
    mean, variance = moments
    channels = int(shape(mean)[1])
    if groups != channels:
        grouped = [-1, groups, channels // groups]
        between, mean = _var_mean(call(aten.reshape.default, mean, grouped), [2], keepdim=True)
        within = call(aten.mean.dim, call(aten.reshape.default, variance, grouped), [2], True)
        mean, variance = (
            call(aten.reshape.default, call(aten.expand.default, each, grouped), [-1, channels])
            for each in (mean, call(aten.add.Tensor, within, between))
        )
    scale = Vector(1.0, call(aten.rsqrt.default, call(aten.add.Tensor, variance, epsilon)))
    return Affine(scale, Vector(-1.0, mean).times(scale))


def _coefficients(norm: GroupNorm) -> Affine:
    site, outer = _producer(norm.source), weight_and_bias(norm.weight, norm.bias)
    layer = site and site.layer
    shares_epsilon = layer and layer.channel_norm and layer.epsilon != norm.epsilon
    if not site or shares_epsilon or (site.layer.statistics and site.layer.statistics.norm_groups):
        inner = _standardising(_moments(norm.source), norm.groups, norm.epsilon)
    else:
        statistics: Statistics[Node] = Statistics("image", norm.groups)
        site.layer.statistics, site.layer.epsilon = statistics, norm.epsilon
        if norm.weight and norm.bias and site.can_read([norm.weight, norm.bias]):
            statistics.weight, statistics.bias = uncopied(norm.weight), uncopied(norm.bias)
            outer = Affine()
        site.update()
        inner = Affine(Vector(1.0, site.result("next_a")), Vector(1.0, site.result("next_b")))
    return inner.then(Affine(Vector(norm.gain), ZERO)).then(outer)


def expand_group_norm(node: Node) -> None:
    """Does nothing unless the node is the result of a group or instance norm."""
    if not (norm := group_norm(node)):
        return
    x = norm.source
    sizes = [-1, int(shape(x)[1])] + [1] * (fake(x).dim() - 2)
    a, b = (call(aten.reshape.default, each.value(), sizes) for each in _coefficients(norm))
    y = call(aten.add.Tensor, call(aten.mul.Tensor, converted(x, torch.float32), a), b)
    y.meta[GROUP_NORM] = norm
    replace(norm.result, converted(y, fake(norm.result).dtype))


def take_mean(node: Node) -> None:
    """Does nothing unless the node is the mean over each image of a layer's output."""
    found = reduction(node)
    if not found or found.name != "mean" or found.axes != set(range(2, fake(found.source).dim())):
        return
    site = _producer(found.source)
    # A last pooling is one kernel of Inductor's, and would be one here too, to round the mean.
    if not site or equal(math.prod(shape(found.source)[2:]), 1) or _only_path(site, node):
        return
    sizes = [-1, site.channels] + [1] * (fake(node).dim() - 2)
    mean = call(aten.reshape.default, _layer_moments(site).mean, sizes)
    replace(node, converted(mean, fake(node).dtype))


def _only_path(site: Site, node: Node) -> bool:
    while node.args[0] is not site.node:
        node = node.args[0]
        if len(node.users) > 1:
            return False
    return True
