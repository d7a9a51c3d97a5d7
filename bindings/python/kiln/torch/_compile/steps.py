"""Divides the pointwise operations around a tensor into steps, each from one tensor to the next.

Nothing here changes what the graph computes, or knows of convolutions.
"""

import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from kiln.torch._compile.nodes import FLOATS, fake, is_tensor, operation, same_sizes, shape
from kiln.torch._compile.vectors import Affine, Vector, number, unexpanded, varying_axes, vector
from kiln.torch._compile.views import axis_after, is_copy, is_view

_COMPARISONS = {"gt": "({0}>{1})", "ge": "({0}>={1})", "lt": "({0}<{1})", "le": "({0}<={1})"}
# CUDA C++ in f32 for what is left of any activation after Inductor's decompositions. Unlike fmaxf,
# the comparisons pass a NaN on.
FORMULAS = {
    "add": "({0}+{1})",
    "sub": "({0}-{1})",
    "mul": "({0}*{1})",
    "div": "({0}/{1})",
    "neg": "(-{0})",
    "reciprocal": "(1.0f/{0})",
    "pow": "powf({0},{1})",
    "abs": "fabsf({0})",
    "relu": "({0}<0.0f?0.0f:{0})",
    "clamp_min": "({0}<{1}?{1}:{0})",
    "clamp_max": "({0}>{1}?{1}:{0})",
    "maximum": "({0}>{1}?{0}:({0}<={1}?{1}:{0}+{1}))",
    "minimum": "({0}<{1}?{0}:({0}>={1}?{1}:{0}+{1}))",
    "where": "({0}?{1}:{2})",
    **_COMPARISONS,
    "sigmoid": "(1.0f/(1.0f+expf(-{0})))",
    **{
        name: name + "f({0})"
        for name in ("exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "sqrt", "rsqrt")
    },
}
_LONGEST_STEP = 48  # nodes


class Kind(enum.Enum):
    COPY = enum.auto()
    VIEW = enum.auto()
    SCALE = enum.auto()
    SHIFT = enum.auto()
    RESIDUAL = enum.auto()  # adds or subtracts another whole tensor
    FUNCTION = enum.auto()


@dataclass(frozen=True)
class Step:
    kind: Kind
    source: Node
    nodes: Sequence[Node]  # in order; nothing else leads from the source to the last one
    channel_axis: int  # of the result

    @property
    def result(self) -> Node:
        return self.nodes[-1]

    @property
    def operands(self) -> list[Node]:
        """The other tensors that it reads, but for those that are filled with a number."""
        inside = {self.source, *self.nodes}
        read = (each for node in self.nodes for each in node.all_input_nodes if each not in inside)
        return [each for each in dict.fromkeys(read) if is_tensor(each) and number(each) is None]

    @property
    def per_image(self) -> bool:
        rank = fake(self.result).dim()
        return any(varying_axes(each, rank) - {self.channel_axis} for each in self.operands)

    def vector(self, operand: object) -> Vector:
        return vector(operand, fake(self.result).dim(), self.channel_axis)

    def terms(self) -> tuple[float, float, object]:
        """Of a sum or a difference: the source's factor, the other term's factor, and that term."""
        left, right = self.result.args
        factor = self.result.kwargs.get("alpha", 1) * (-1 if operation(self.result) == "sub" else 1)
        return (1.0, factor, right) if left is self.source else (factor, 1.0, left)

    def affine(self) -> Affine:
        """What any step but a function does to its source. A residual itself is left out."""
        if self.kind is Kind.RESIDUAL:
            return Affine(Vector(self.terms()[0]))
        if self.kind is Kind.SHIFT:
            own, factor, other = self.terms()
            return Affine(Vector(own), self.vector(other).times(Vector(factor)))
        if self.kind is not Kind.SCALE:
            return Affine()
        if operation(self.result) == "neg":
            return Affine(Vector(-1.0))
        scale = self.vector(next(each for each in self.result.args if each is not self.source))
        return Affine(scale.inverse() if operation(self.result) == "div" else scale)


def composed(steps: Sequence[Step]) -> Affine:
    return functools.reduce(Affine.then, map(Step.affine, steps), Affine())


def views_in(steps: Sequence[Step]) -> list[Node]:
    return [step.result for step in steps if step.kind is Kind.VIEW]


def _is_pointwise(node: Node, dtype: torch.dtype) -> bool:
    if is_copy(node, dtype):
        return True
    return (
        operation(node) in FORMULAS
        and is_tensor(node)
        and (fake(node).dtype in (dtype, torch.float32) or operation(node) in _COMPARISONS)
        and all(key == "alpha" and number(value) for key, value in node.kwargs.items())
        and all(is_tensor(each) or number(each) is not None for each in node.args)
    )


def _is_vector(operand: Node, result: Node, channel_axis: int) -> bool:
    allowed = {0, 1} if channel_axis == 1 else {channel_axis}
    return (
        fake(operand).dtype in FLOATS
        and fake(operand).device == fake(result).device
        and varying_axes(operand, fake(result).dim()) <= allowed
    )


def _linear_kind(node: Node, source: Node) -> Kind:
    name, others = operation(node), [each for each in node.args if each is not source]
    if name == "neg":
        return Kind.SCALE
    if len(others) != 1:
        return Kind.FUNCTION
    constant, first = number(others[0]), node.args[0] is source
    if name in ("add", "sub"):
        unchanged = constant == 0 and (first or (name == "add" and not node.kwargs))
        return Kind.COPY if unchanged else Kind.SHIFT
    if constant != 0 and (name == "mul" or (name == "div" and first)):
        return Kind.COPY if constant == 1 else Kind.SCALE
    return Kind.FUNCTION


def _step(source: Node, nodes: Sequence[Node], channel_axis: int) -> Step | None:
    last, step = nodes[-1], Step(Kind.FUNCTION, source, nodes, channel_axis)
    if not all(same_sizes(shape(node), shape(source)) for node in nodes):
        return None
    if fake(source).dtype not in FLOATS or fake(last).dtype not in FLOATS:
        return None
    if is_copy(last) and len(nodes) == 1:
        return Step(Kind.COPY, source, nodes, channel_axis)
    kind = _linear_kind(last, source) if len(nodes) == 1 else Kind.FUNCTION
    operands = step.operands
    if kind is Kind.SHIFT and operands and same_sizes(shape(unexpanded(operands[0])), shape(last)):
        kind = Kind.RESIDUAL
    elif not all(_is_vector(each, last, channel_axis) for each in operands):
        return None
    return Step(kind, source, nodes, channel_axis)


def step_after(source: Node, channel_axis: int, dtype: torch.dtype) -> Step | None:
    """The shortest step after which nothing reads the source, or anything on the way."""
    if len(source.users) == 1 and is_view(view := next(iter(source.users))) and not is_copy(view):
        axis = axis_after(view, channel_axis)
        return None if axis is None else Step(Kind.VIEW, source, [view], axis)
    readers = set(source.users)
    nodes: list[Node] = []
    while readers and len(nodes) < _LONGEST_STEP:
        node = min(readers)
        if not _is_pointwise(node, dtype):
            return None
        readers.remove(node)
        nodes.append(node)
        if not readers and fake(node).dtype != torch.bool:
            return _step(source, nodes, channel_axis)
        readers.update(node.users)
    return None


def steps_after(source: Node, channel_axis: int, dtype: torch.dtype) -> Iterator[Step]:
    while step := step_after(source, channel_axis, dtype):
        yield step
        source, channel_axis = step.result, step.channel_axis


def region_before(
    result: Node, inputs: Callable[[Node], Sequence[Node]]
) -> tuple[Node, list[Node]] | None:
    """The nearest tensor through which every path to `result` goes, and the nodes after it.

    `inputs` gives those of a node that count, or none if the region can't hold the node.
    """
    frontier = {result}
    nodes: list[Node] = []
    while len(nodes) < _LONGEST_STEP:
        node = max(frontier)
        if not (found := inputs(node)):
            break
        nodes.append(node)
        frontier = (frontier - {node}) | set(found)
        if len(frontier) == 1:
            return frontier.pop(), nodes[::-1]
    return None


def step_before(result: Node, dtype: torch.dtype) -> Step | None:
    """The shortest step that gives a tensor of (N, C, ...). What lies on the way may be shared."""

    def inputs(node: Node) -> list[Node]:
        if not _is_pointwise(node, dtype):
            return []
        if is_copy(node):
            return [node.args[0]]
        tensors = [each for each in node.all_input_nodes if number(each) is None]
        whole = [each for each in tensors if not _is_vector(each, result, 1)]
        # In an image of one pixel every tensor is a vector.
        return whole or [each for each in tensors if same_sizes(shape(each), shape(result))]

    region = region_before(result, inputs)
    return region and _step(*region, 1)


def ending_in(dtype: torch.dtype, steps: Sequence[Step]) -> list[Step]:
    """The longest run from the first step that ends in this type, and not in a view."""
    kept = list(steps)
    while kept and (fake(kept[-1].result).dtype != dtype or kept[-1].kind is Kind.VIEW):
        kept.pop()
    return kept


def split_linear(steps: Sequence[Step]) -> tuple[list[Step], list[Step]]:
    """The leading steps that a scale, a bias and a residual can stand for, and the others.

    A last shift by a number goes with the others, where it needs no vector.
    """
    count = next((i for i, step in enumerate(steps) if step.kind is Kind.FUNCTION), len(steps))
    for index in reversed(range(count)):
        if steps[index].operands:
            break
        if steps[index].kind is Kind.SHIFT:
            count = index
    return list(steps[:count]), list(steps[count:])
