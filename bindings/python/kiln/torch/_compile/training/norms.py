"""Restates a norm in training as a * raw + b, and its backward as p * g + q * (raw - mean) + r.

Neither fixes a layout, and a convolution can give the vectors of each.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import Node

from kiln.torch._compile import layouts
from kiln.torch._compile.nodes import (
    argument,
    aten,
    converted,
    equal,
    example,
    fake,
    operation,
    same_sizes,
    shape,
)
from kiln.torch._compile.training import formulas
from kiln.torch._compile.training.edits import (
    is_conversion,
    only_user,
    reshaped_like,
    substitute,
    unwidened,
)
from kiln.torch._compile.training.passes import Pass, pixel_axes, widened
from kiln.torch._compile.views import is_reshape
from kiln.torch._fused import Statistics

_TRACKED = aten._native_batch_norm_legit_functional.default
_UNTRACKED = aten._native_batch_norm_legit.no_stats
_GROUP = aten.native_group_norm.default
_BACKWARD = {aten.native_batch_norm_backward.default, aten.native_group_norm_backward.default}
RUNNING = "kiln_running"  # marks the new value of a running statistic
OPERATORS = {_TRACKED, _UNTRACKED, _GROUP, *_BACKWARD}


@dataclass
class Norm:
    node: Node
    raw: Node  # (N, C, ...)
    weight: Node | None  # (C)
    bias: Node | None
    groups: int
    per_image: bool
    epsilon: float
    backward: Node | None


@dataclass
class Restated:
    """A norm whose forward pass has been replaced."""

    norm: Norm
    mean: Node
    variance: Node
    a: Node
    b: Node
    result: Node


def _items(node: Node) -> dict[int, Node]:
    return {item.args[1]: item for item in node.users}


def _summed_over_images(item: Node, images: Node) -> Node | None:
    """An instance norm's parameter gets the sum of its copies' gradients."""
    view = only_user(item)
    total = view and is_reshape(view) and same_sizes(shape(view), shape(images)[:2])
    total = only_user(view) if view and total else None
    is_sum = total and total.target is aten.sum.dim_IntList and list(total.args[1]) == [0]
    return total if is_sum else None


def _as_instance_norm(norm: Norm) -> Norm | None:
    """PyTorch states one as a batch norm of one image with N * C channels."""
    if not is_reshape(norm.raw):
        return None
    images = norm.raw.args[0]
    sizes = shape(images)
    if len(sizes) < 3 or not isinstance(sizes[1], int):
        return None
    if not same_sizes(shape(norm.raw), (1, sizes[0] * sizes[1], *sizes[2:])):
        return None
    for copies in filter(None, (norm.weight, norm.bias)):
        if operation(copies) != "repeat" or not same_sizes(shape(copies.args[0]), sizes[1:2]):
            return None
    gradients = _items(norm.backward) if norm.backward else {}
    if not all(_summed_over_images(item, images) for i, item in gradients.items() if i):
        return None
    weight, bias = (copies and copies.args[0] for copies in (norm.weight, norm.bias))
    return dataclasses.replace(
        norm, raw=images, weight=weight, bias=bias, groups=sizes[1], per_image=True
    )


def _backward_readers(node: Node) -> set[Node]:
    readers = (_backward_readers(u) if operation(u) == "alias" else {u} for u in node.users)
    return set().union(*readers)


def match(node: Node) -> Norm | None:
    if node.target not in (_TRACKED, _UNTRACKED, _GROUP):
        return None
    raw, weight, bias, *options = node.args
    if fake(raw).dim() < 3 or not all(map(example, shape(raw))) or 0 not in _items(node):
        return None
    # Only its backward may read the saved mean and deviation, since they go away.
    saved = (item for index, item in _items(node).items() if index in (1, 2))
    readers = set().union(*map(_backward_readers, saved))
    if len(readers) > 1 or any(reader.target not in _BACKWARD for reader in readers):
        return None
    backward, is_group = next(iter(readers), None), node.target is _GROUP
    groups, epsilon = options[-2] if is_group else shape(raw)[1], options[-1]
    if not (isinstance(epsilon, float) and epsilon >= 0 and (is_group or options[-3] is True)):
        return None
    norm = Norm(node, raw, weight, bias, groups, is_group, epsilon, backward)
    norm = norm if is_group else _as_instance_norm(norm) or norm
    norm.raw = unwidened(norm.raw)
    return norm if isinstance(norm.groups, int) and isinstance(shape(norm.raw)[1], int) else None


def _vectors_from(producer: Pass | None, norm: Norm) -> Sequence[Node] | None:
    """The mean, the variance, a and b."""
    if not producer or not producer.can_read(norm.weight, norm.bias):
        return None
    layer = producer.layer()
    if layer.statistics or (norm.weight is None) != (norm.bias is None):
        return None
    vectors = layer.epilogue.bias, norm.weight, norm.bias
    if any(vector and fake(vector).dtype != fake(layer.x).dtype for vector in vectors):
        wide = widened(fake(layer.x).dtype)
        vectors = tuple(vector and converted(vector, wide) for vector in vectors)  # type: ignore[assignment]
    layer.epilogue.bias, layer.epsilon = vectors[0], norm.epsilon
    per = "image" if norm.per_image else "channel"
    layer.statistics = Statistics(per, norm.groups, *vectors[1:])
    producer.restate(layer)
    return [producer.result(name) for name in ("mean", "variance", "next_a", "next_b")]


def restate_forward(norm: Norm, producer: Pass | None) -> Restated:
    graph, raw, items = norm.node.graph, norm.raw, _items(norm.node)
    vectors = _vectors_from(producer, norm)
    with layouts.in_place_of(norm.node):
        if vectors:
            mean, variance, a, b = vectors
        else:
            mean, variance = layouts.trace(graph, formulas.moments, raw, norm.per_image)
            terms = mean, variance, norm.weight, norm.bias, norm.groups, norm.epsilon
            a, b = layouts.trace(graph, formulas.coefficients, *terms)
        result = layouts.trace(graph, formulas.normalised, raw, a, b, fake(items[0]).dtype)
        news = {0: result}
        if norm.node.target is _TRACKED:
            *_, old_mean, old_variance, _, momentum, _ = norm.node.args
            terms = old_mean, old_variance, raw, mean, variance, momentum
            news[3], news[4] = layouts.trace(graph, formulas.running, *terms)
            news[3].meta[RUNNING] = news[4].meta[RUNNING] = True
    for index in news.keys() & items.keys():
        substitute(items[index], news[index])
    return Restated(norm, mean, variance, a, b, result)


def incoming_gradient(norm: Norm) -> Node | None:
    """That of the norm's result, in raw's shape if the graph has it so."""
    gradient = norm.backward and norm.backward.args[0]
    if gradient and is_reshape(gradient) and same_sizes(shape(gradient.args[0]), shape(norm.raw)):
        gradient = gradient.args[0]
    return gradient and unwidened(gradient)


def channel_sums(tensor: Node) -> list[Node]:
    """Its readers that sum all but the channels, as a bias's gradient does."""
    rank, sums = fake(tensor).dim(), []
    for user in tensor.users:
        if is_conversion(user) and fake(user).is_floating_point():
            sums += channel_sums(user)
        elif user.target is aten.sum.dim_IntList and fake(user).is_floating_point():
            axes = sorted(axis % rank for axis in argument(user, 1, "dim") or ())
            sums += [user] if axes == [0, *pixel_axes(fake(tensor))] else []
    return sums


def raw_gradient_sums(norm: Norm) -> list[Node]:
    item = _items(norm.backward).get(0) if norm.backward else None
    tensors = [item, *filter(is_reshape, item.users)] if item else []
    alike = (tensor for tensor in tensors if same_sizes(shape(tensor), shape(norm.raw)))
    return [total for tensor in alike for total in channel_sums(tensor)]


def restate_backward(forward: Restated, vectors: Sequence[Node] | None) -> None:
    """`vectors` are as formulas.backward_vectors() gives them, if a convolution has done so."""
    norm, mean = forward.norm, forward.mean
    backward, gradient = norm.backward, incoming_gradient(norm)
    if not backward or not gradient:
        return
    graph, raw, items = backward.graph, norm.raw, _items(backward)
    with layouts.in_place_of(backward):
        gradient = reshaped_like(gradient, raw)
        terms = gradient, raw, mean, forward.variance, norm.weight, norm.groups, norm.epsilon
        vectors = vectors or layouts.trace(graph, formulas.backward_vectors, *terms)
        raw_gradient = layouts.trace(
            graph, formulas.raw_gradient, gradient, raw, mean, *vectors[2:5]
        )
    for total in raw_gradient_sums(norm):
        substitute(total, vectors[5])
    for index, item in items.items():
        is_repeated = index and not equal(fake(item).numel(), shape(raw)[1])
        old = (is_repeated and _summed_over_images(item, raw)) or item
        substitute(old, (raw_gradient, *vectors)[index])
