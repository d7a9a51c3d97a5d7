"""Recognises ATen's activations, and their backward operators, as the library's."""

import math
from typing import NamedTuple

from torch.fx import Node

from kiln.torch._compile.nodes import argument, aten, operation
from kiln.torch._fused import Activation

OPERATORS = {
    aten.leaky_relu.default,
    aten.hardtanh.default,
    aten.elu.default,
    aten.threshold_backward.default,
    aten.leaky_relu_backward.default,
    aten.hardtanh_backward.default,
    aten.elu_backward.default,
    aten.sigmoid_backward.default,
    aten.tanh_backward.default,
    aten.silu_backward.default,
    aten.gelu_backward.default,
}
# Their derivatives are the same function of the result as of the input.
PIECEWISE_LINEAR = "relu", "leaky_relu", "clipped_relu"


class Backward(NamedTuple):
    """node = its first argument * activation'."""

    node: Node
    activation: Activation
    point: Node  # where the derivative is taken
    at_result: bool  # `point` is the activation's result, and not its input


def _with(name: str, coefficient: object) -> Activation | None:
    is_plain = isinstance(coefficient, (int, float)) and 0 < coefficient < float("inf")
    return Activation(name, float(coefficient)) if is_plain else None  # type: ignore[arg-type]


def _clipped(top: object) -> Activation | None:
    """A result that was rounded to below the top wouldn't show that it had been clipped."""
    fits_bf16 = isinstance(top, (int, float)) and (math.frexp(top)[0] * 2**8).is_integer()
    return _with("clipped_relu", top) if fits_bf16 else None


def forward(node: Node) -> Activation | None:
    """Only those whose result gives their derivative."""
    match operation(node):
        case "relu" | "sigmoid" | "tanh" as name:
            return Activation(name)
        case "leaky_relu":
            return _with("leaky_relu", argument(node, 1, "negative_slope", 0.01))
        case "hardtanh" if argument(node, 1, "min_val", -1) == 0:
            return _clipped(argument(node, 2, "max_val", 1))
        case "elu" if all(scale == 1 for scale in node.args[2:]) and not node.kwargs:
            return _with("elu", argument(node, 1, "alpha", 1))
    return None


def backward(node: Node) -> Backward | None:
    activation: Activation | None
    match (operation(node), *node.args[1:]):
        case ("threshold_backward", point, 0):
            activation, at_result = Activation("relu"), False
        case ("leaky_relu_backward", point, slope, at_result):
            activation = _with("leaky_relu", slope)
        case ("hardtanh_backward", point, 0, top):
            activation, at_result = _clipped(top), False
        case ("elu_backward", alpha, 1, 1, at_result, point):
            activation = _with("elu", alpha)
        case ("sigmoid_backward" | "tanh_backward" as name, point):
            activation, at_result = Activation(name.removesuffix("_backward")), True
        case ("silu_backward" | "gelu_backward" as name, point):
            is_exact = node.kwargs.get("approximate", "none") == "none"
            activation = Activation(name.removesuffix("_backward")) if is_exact else None
            at_result = False
        case _:
            return None
    if activation and activation.name in PIECEWISE_LINEAR:
        at_result = forward(point) == activation
    return Backward(node, activation, point, at_result) if activation else None
