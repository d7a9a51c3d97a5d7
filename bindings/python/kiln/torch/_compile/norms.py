"""Recognises norms by what they compute. Nothing here changes that, or knows of convolutions."""

import math
import operator
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch.fx import Node

from kiln.torch._compile.nodes import (
    FLOATS,
    argument,
    aten,
    equal,
    example,
    fake,
    is_tensor,
    operation,
    same_sizes,
    shape,
)
from kiln.torch._compile.vectors import number, unexpanded
from kiln.torch._compile.views import is_reshape, uncopied, unshaped

# These reshape their input, so they are far easier to read before they are decomposed.
KEPT_WHOLE = frozenset({aten.native_group_norm.default, aten._native_batch_norm_legit.no_stats})


class Reduction(NamedTuple):
    name: str  # "sum", "mean" or "var"
    source: Node
    axes: frozenset[int]
    correction: float = 0

    @property
    def terms(self) -> int | None:
        """Their number, if it is a constant."""
        count = math.prod(shape(self.source)[axis] for axis in self.axes)
        constant = example(count)
        return constant if constant and equal(count, constant) else None


def reduction(node: Node) -> Reduction | None:
    name, call = operation(node), node
    if node.target is operator.getitem and operation(node.args[0]) == "var_mean":
        name, call = ("var", "mean")[node.args[1]], node.args[0]
    elif name not in ("sum", "mean", "var"):
        return None
    source, axes = call.args[0], argument(call, 1, "dim")
    if not isinstance(axes, (list, tuple)) or not axes or not fake(source).dim():
        return None
    if fake(source).dtype not in FLOATS or fake(node).dtype not in FLOATS:
        return None
    correction: float | None = 0
    if name == "var":
        given = call.kwargs.get("correction")
        correction = 1 if given is None else number(given)
        if call.target not in (aten.var.correction, aten.var_mean.correction):
            return None
    if correction is None:
        return None
    return Reduction(
        name, source, frozenset(axis % fake(source).dim() for axis in axes), correction
    )


def _lines_up(reduced: Node, source: Node, axes: frozenset[int]) -> bool:
    """Whether broadcasting takes each value back to the elements that it was reduced from."""
    kept = [1 if axis in axes else size for axis, size in enumerate(shape(source))]
    return same_sizes(shape(unexpanded(reduced)), kept)


def _centred(node: Node, axes: frozenset[int]) -> Node | None:
    """x, if the node is x less its mean over the axes."""
    node = uncopied(node)
    if operation(node) != "sub" or node.kwargs or not all(map(is_tensor, node.args)):
        return None
    x, mean = uncopied(node.args[0]), reduction(unshaped(unexpanded(node.args[1])))
    matches = mean and (mean.name, uncopied(mean.source), mean.axes) == ("mean", x, axes)
    return x if matches and _lines_up(node.args[1], x, axes) else None


def _squared(node: Node) -> Node | None:
    node = uncopied(node)
    if operation(node) not in ("pow", "mul") or not is_tensor(node.args[0]):
        return None
    base, other = uncopied(node.args[0]), node.args[1]
    if operation(node) == "mul":
        return base if is_tensor(other) and uncopied(other) is base else None
    if number(other) != 2:
        return None
    return uncopied(base.args[0]) if operation(base) == "abs" else base


@dataclass(frozen=True)
class Spread:
    """gain * max(S + epsilon, floor) ** power, where S is the source's mean square or variance."""

    source: Node
    axes: frozenset[int]
    centred: bool
    gain: float = 1.0
    epsilon: float = 0.0
    floor: float = 0.0
    power: float = 1.0

    def raised(self, power: float) -> "Spread":
        return replace(self, gain=self.gain**power, power=self.power * power)


def _second_moment(found: Reduction) -> Spread | None:
    count, axes = found.terms, found.axes
    if found.name == "var":
        if not found.correction:
            return Spread(uncopied(found.source), axes, True)
        if not count or count <= found.correction:
            return None
        return Spread(uncopied(found.source), axes, True, count / (count - found.correction))
    gain = count if found.name == "sum" else 1
    if not gain or not (base := _squared(found.source)):
        return None
    centre = _centred(base, axes)
    return Spread(centre or base, axes, centre is not None, gain)


_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0}


def _spread(operand: object) -> Spread | None:
    if not isinstance(operand, Node) or not is_tensor(operand):
        return None
    node = unshaped(operand)
    if found := reduction(node):
        return _second_moment(found)
    name = operation(node)
    if name in _POWERS:
        inner = _spread(node.args[0])
        return inner and inner.raised(_POWERS[name])
    if name not in ("pow", "mul", "div", "add", "clamp_min", "maximum") or node.kwargs:
        return None
    swapped = name != "pow" and number(node.args[1]) is None
    other, constant = node.args[swapped], number(node.args[not swapped])
    if constant is None or not (inner := _spread(other)):
        return None
    if name == "pow":
        return inner.raised(constant) if 0 < abs(constant) <= 2 else None
    if name == "add":
        if constant < 0 or inner.power != 1 or inner.floor:
            return None
        return replace(inner, epsilon=inner.epsilon + constant / inner.gain)
    if constant <= 0:
        return None
    if name == "div":
        inner, constant = (inner.raised(-1), constant) if swapped else (inner, 1 / constant)
    if name in ("mul", "div"):
        return replace(inner, gain=inner.gain * constant)
    if inner.power < 0 or inner.floor:
        return None
    return replace(inner, floor=(constant / inner.gain) ** (1 / inner.power))


def normalisation(node: Node) -> Spread | None:
    """If the node is a tensor, centred or not, over the root of its own spread."""
    name = operation(node)
    if name not in ("mul", "div") or node.kwargs or not all(map(is_tensor, node.args)):
        return None
    for value, factor in (node.args, node.args[::-1]) if name == "mul" else (node.args,):
        if not same_sizes(shape(value), shape(node)) or not (spread := _spread(unexpanded(factor))):
            continue
        spread = spread.raised(-1) if name == "div" else spread
        source = _centred(value, spread.axes) if spread.centred else uncopied(value)
        if (
            spread.power == -0.5
            and source is spread.source
            and _lines_up(factor, value, spread.axes)
        ):
            return spread
    return None


class GroupNorm(NamedTuple):
    """Also an instance norm, which has a group for each channel."""

    source: Node  # (N, C, ...)
    result: Node
    groups: int
    epsilon: float
    weight: Node | None = None  # these two have C values
    bias: Node | None = None
    gain: float = 1.0


def _instance_norm(result: Node, call: Node) -> GroupNorm | None:
    """PyTorch runs it as a batch norm of one image, whose channels are those of every image."""
    source, weight, bias, training, _, epsilon = call.args
    if not training or not equal(shape(source)[0], 1):
        return None
    if (
        is_reshape(source)
        and len(result.users) == 1
        and is_reshape(after := next(iter(result.users)))
    ):
        before = source.args[0]
        vectors = [each for each in (weight, bias) if each]
        if (
            same_sizes(shape(before), shape(after))
            and same_sizes(shape(before)[2:], shape(source)[2:])
            and fake(before).dim() == fake(source).dim()
            and all(operation(each) == "repeat" for each in vectors)
            and all(same_sizes(shape(each.args[0]), shape(before)[1:2]) for each in vectors)
        ):
            source, result = before, after
            weight, bias = weight and weight.args[0], bias and bias.args[0]
    channels = shape(source)[1]
    if not equal(channels, example(channels)):
        return None
    return GroupNorm(source, result, int(channels), epsilon, weight, bias)


def group_norm(node: Node) -> GroupNorm | None:
    """If the node is a norm's result, and nothing reads the statistics that come with it."""
    found, call = None, node.args[0] if node.target is operator.getitem else node
    if (
        call.target in KEPT_WHOLE
        and call is not node
        and node.args[1] == 0
        and len(call.users) == 1
    ):
        if call.target is aten.native_group_norm.default:
            source, weight, bias, *_, groups, epsilon = call.args
            found = GroupNorm(source, node, groups, epsilon, weight, bias)
        else:
            found = _instance_norm(node, call)
    elif (spread := normalisation(node)) and spread.centred and not spread.floor:
        channels = shape(node)[1] if spread.axes == set(range(2, fake(node).dim())) else None
        if isinstance(channels, int):
            found = GroupNorm(spread.source, node, channels, spread.epsilon, gain=spread.gain)
    if not found or not isinstance(found.groups, int) or number(found.epsilon) is None:
        return None
    x = fake(found.source)
    filled = all((example(size) or 0) > 0 for size in x.shape)
    return found if x.dim() > 2 and x.dtype in FLOATS and filled and found.epsilon >= 0 else None
