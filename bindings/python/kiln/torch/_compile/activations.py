"""Turns pointwise steps into one of the library's activations, or else into a CUDA expression."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node, map_arg

from kiln.torch._compile.nodes import operation, real_tensors
from kiln.torch._compile.steps import FORMULAS, Kind, Step
from kiln.torch._compile.vectors import number
from kiln.torch._compile.views import is_copy, is_view
from kiln.torch._fused import Activation

T = TypeVar("T")

# An expression can't name a value, so each reuse of one doubles its text.
_LONGEST_EXPRESSION = 2000
_LARGEST_LITERAL = torch.finfo(torch.float32).max
_FAR = 1e40  # past every f32, so it stands for infinity

# The library's activations, as PyTorch computes them.
_PLAIN: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": torch.clone,
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
# With these comes a point where the function's magnitude is its coefficient, and the sign there.
_WITH_COEFFICIENT: dict[str, tuple[Callable[[Tensor, float], Tensor], float, int]] = {
    "clipped_relu": (lambda x, top: x.clamp(0, top), _FAR, 1),
    "leaky_relu": (F.leaky_relu, -1.0, -1),
    "elu": (F.elu, -_FAR, -1),
}


def _through(steps: Sequence[Step], value: T, apply: Callable[[Node, Mapping[Node, T]], T]) -> T:
    """Follows a value through the steps. Pixels may move between one and the next."""
    for step in steps:
        values = {step.source: value}
        for node in step.nodes:
            same = is_copy(node) or is_view(node)
            values[node] = value = values[node.args[0]] if same else apply(node, values)
    return value


def _evaluate(steps: Sequence[Step], x: Tensor) -> Tensor:
    def apply(node: Node, values: Mapping[Node, Tensor]) -> Tensor:
        args = map_arg(node.args, lambda n: values[n] if n in values else x.new_tensor(number(n)))
        return node.target(*args, **node.kwargs)

    return _through(steps, x, apply)


@functools.cache
def _probes() -> Tensor:
    magnitudes = torch.cat([torch.logspace(-8, 30, 229), torch.arange(0, 32, 1 / 16)]).double()
    return torch.cat([magnitudes, -magnitudes, torch.tensor([torch.nan])])


def named(steps: Sequence[Step]) -> Activation | None:
    """Compares values in f64, since there is no end to the ways of spelling a function."""
    if all(step.kind in (Kind.COPY, Kind.VIEW) for step in steps):
        return Activation()
    if any(step.operands for step in steps):
        return None
    with real_tensors():
        # A function's corners tend to lie at its own constants.
        nodes = (node for step in steps for node in step.nodes)
        constants = [number(each) or 0.0 for node in nodes for each in node.args]
        corners = torch.tensor(constants, dtype=torch.float64)
        x = torch.cat([_probes(), corners * (1 - 1e-9), corners, corners * (1 + 1e-9)])
        # However small, a margin from zero or from a limit is what keeps a later logarithm finite.
        limits = x.new_tensor([-_FAR, 0, _FAR])
        y, at_limits = _evaluate(steps, x), _evaluate(steps, limits)

        def matches(function: Callable[..., Tensor], *rest: float) -> bool:
            close = torch.allclose(y, function(x, *rest), rtol=1e-6, atol=1e-12, equal_nan=True)
            return close and torch.allclose(at_limits, function(limits, *rest), rtol=1e-12, atol=0)

        for name, plain in _PLAIN.items():
            if matches(plain):
                return Activation(name)
        for name, (function, point, sign) in _WITH_COEFFICIENT.items():
            coefficient = sign * _evaluate(steps, x.new_tensor(point)).item()
            if 0 < coefficient < _FAR and matches(function, coefficient):
                return Activation(name, coefficient)
    return None


def _literal(value: float) -> str:
    text = f"{max(-_LARGEST_LITERAL, min(value, _LARGEST_LITERAL)):.9g}"
    text += "f" if re.search("[.e]", text) else ".0f"
    return f"({text})" if text.startswith("-") else text


# With 16-bit tensors, rounding hides the error of the hardware's approximations.
_APPROXIMATE = {
    "div": "__fdividef({0},{1})",
    "reciprocal": "__fdividef(1.0f,{0})",
    "exp": "__expf({0})",
    "sigmoid": "__fdividef(1.0f,1.0f+__expf(-{0}))",
}


def _formula(node: Node, args: list[str], approximate: bool) -> str:
    name, constant = operation(node), number(node.args[-1])
    if name == "div" and constant:
        return f"({args[0]}*{_literal(1 / constant)})"
    if name == "pow" and constant in (2, 3, 4):
        return "(" + "*".join(args[:1] * int(constant)) + ")"
    if "alpha" in node.kwargs:
        args[1] = f"({args[1]}*{_literal(node.kwargs['alpha'])})"
    return ((approximate and _APPROXIMATE.get(name)) or FORMULAS[name]).format(*args)


def expression(
    steps: Sequence[Step], source: str, operands: Mapping[Node, str], dtype: torch.dtype
) -> Activation | None:
    """`source` and `operands` give the text for what the steps read. None if it is too long."""

    def apply(node: Node, texts: Mapping[Node, str]) -> str:
        known = {**operands, **texts}
        args = [known.get(each) or _literal(number(each) or 0.0) for each in node.args]
        return _formula(node, args, approximate=dtype != torch.float32)[: _LONGEST_EXPRESSION + 1]

    text = _through(steps, source, apply)
    return Activation("expression", expression=text) if len(text) <= _LONGEST_EXPRESSION else None
