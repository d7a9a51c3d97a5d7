"""Convolution plans. The classes mirror those of kiln/conv.h."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from kiln._kiln import (
    Plan,
    compile_async,
    find,
    layout_of,
    list_algorithms,
    list_operands,
    output_shape,
    preload,
    rank,
    transposed_shape,
)
from kiln._records import Candidate, Found

__all__ = [
    "Candidate",
    "ChannelNorm",
    "Derivative",
    "Epilogue",
    "Found",
    "NormBackward",
    "Operand",
    "Options",
    "Plan",
    "Problem",
    "Prologue",
    "Quantization",
    "Scalars",
    "Second",
    "Statistics",
    "Tensor",
    "Window",
    "compile_async",
    "find",
    "list_algorithms",
    "operands_of",
    "output_shape",
    "preload",
    "rank",
    "transposed_shape",
]

Axes = int | Sequence[int]  # a value for each spatial axis, or one for all
Per = Literal["channel", "image"]  # a vector's shape: (channels,), or (N, channels)


@dataclass(frozen=True)
class Tensor:
    """Axes are (N, C, spatial...) or (K, C / groups, filter...) whatever the strides."""

    type: str
    shape: Sequence[int]
    strides: Sequence[int] | None = None  # in elements; packed channels-first by default

    @classmethod
    def of(cls, array: object) -> "Tensor":
        return cls(*layout_of(array))

    @classmethod
    def channels_last(cls, type: str, shape: Sequence[int]) -> "Tensor":
        strides, run = [1] * len(shape), 1
        for axis in [1, *range(len(shape) - 1, 1, -1), 0]:
            strides[axis] = run
            run *= max(shape[axis], 1)
        return cls(type, tuple(shape), tuple(strides))


@dataclass(frozen=True)
class Window:
    """x passes through the prologue, is upsampled, is padded, and then meets the filter."""

    stride: Axes = 1
    pad_low: Axes = 0
    pad_high: Axes | None = None  # pad_low by default
    dilation: Axes = 1
    groups: int = 1
    flip: bool = False
    padding: Literal["zeros", "reflect", "replicate", "circular"] = "zeros"
    upsample: Axes = 1  # how often each pixel of x is repeated


@dataclass(frozen=True)
class Prologue:
    """The source, which is x or the data gradient's dy, becomes activation(a * source + b)."""

    a: bool = False
    b: bool = False
    per: Per = "channel"
    activation: str = "identity"
    expression: str = ""  # for the activation "expression": the whole formula, in x, a and b


@dataclass(frozen=True)
class Epilogue:
    """out = activation(alpha * scale[k] * sum + beta * residual + gamma * bias[k])"""

    bias: bool = False
    scale: bool = False
    vector_type: str | None = (
        None  # of bias and scale; the output's by default, or f32 if that has 8 bits
    )
    residual: Tensor | None = None
    activation: str = "identity"
    propagate_nan: bool = True
    expression: str = ""  # for the activation "expression"
    residual_after_activation: bool = False  # beta * residual is added to its result instead


@dataclass(frozen=True)
class ChannelNorm:
    """normalized = activation(norm(the channels of an output pixel) * weight[k] + bias[k])"""

    norm: Literal["rms", "layer", "l2"] = "rms"
    weight: bool = False
    bias: bool = False
    activation: str = "identity"
    in_place: bool = False  # it replaces the output, and there is no `normalized`


@dataclass(frozen=True)
class Statistics:
    """The output's mean and biased variance, and with `norm_groups` the next prologue's a and b."""

    per: Per = "channel"
    norm_groups: int = 0
    affine: bool = False  # that norm reads norm_weight and norm_bias


@dataclass(frozen=True)
class Derivative:
    """The output is the gradient of activation(raw_a * raw + raw_b), and is taken back through it.

    With `norm_groups`, it also gives the gradients of the norm that made raw_a and raw_b, and the
    coefficients of a NormBackward.
    """

    activation: str = "identity"
    from_result: bool = False  # `activated` gives the derivative
    a_and_b: bool = False
    per: Per = "channel"
    norm_groups: int = 0
    affine: bool = False  # that norm reads norm_weight
    bias_gradient: bool = False


@dataclass(frozen=True)
class NormBackward:
    """The incoming gradient g becomes raw_gradient = p * g + q * (raw - mean) + r."""

    per: Per = "channel"


@dataclass(frozen=True)
class Quantization:
    """Which scales of an 8-bit problem are operands, in f32. Each multiplies one of the Scalars.

    A tensor stands for its elements times its scale. The source is x, or the data gradient's dy.
    """

    source_scale: bool = False  # this and the filter's multiply alpha
    filter_scale: Literal["none", "tensor", "channel"] = "none"
    residual_scale: bool = False  # multiplies beta
    output_scale: bool = False  # divides the epilogue's result
    amax: bool = False  # writes the largest magnitude of that result, before the division


@dataclass(frozen=True)
class Second:
    """A forward convolution of the first one's result."""

    w: Tensor
    y: Tensor
    window: Window = Window()
    epilogue: Epilogue = Epilogue()


@dataclass(frozen=True)
class Problem:
    """A gradient has the name, shape and strides of the tensor that it is the gradient of."""

    x: Tensor | None = None
    w: Tensor | None = None
    y: Tensor | None = None
    window: Window = Window()
    epilogue: Epilogue = Epilogue()
    pass_: Literal["fwd", "dgrad", "wgrad", "bgrad"] = "fwd"
    tf32: bool = False
    second: Second | None = None
    prologue: Prologue | None = None
    channel_norm: ChannelNorm | None = None
    statistics: Statistics | None = None
    derivative: Derivative | None = None
    norm_backward: NormBackward | None = None
    quantization: Quantization = Quantization()  # only with 8-bit inputs


class Operand(NamedTuple):
    name: str  # its keyword in Plan.execute
    role: Literal["input", "output"]
    tensor: Tensor


def operands_of(problem: Problem) -> list[Operand]:
    """Every operand that an execution takes, the main output first."""
    return [Operand(name, role, Tensor(*layout)) for name, role, layout in list_operands(problem)]


@dataclass(frozen=True)
class Options:
    workspace_limit: int | None = None
    deterministic: bool = False
    contain_nan: bool = False
    algorithm: str = ""
    tune: bool | None = None
    runtime_shapes: bool = False
    device: int | str | None = None  # with a card's name, such as "h100", planning needs no GPU


@dataclass(frozen=True)
class Scalars:
    """The numbers of one execution, which never cause a compile."""

    alpha: float = 1.0
    beta: float | None = None  # 1 with a residual, else 0
    gamma: float = 1.0
    coefficient: float | None = None  # of the epilogue's activation
    prologue_coefficient: float | None = None
    norm_coefficient: float | None = None  # of the channel norm's activation
    epsilon: float = 1e-5  # of the channel norm, and of the statistics' or the derivative's norm
    derivative_coefficient: float | None = None
    output_scale: float = 1.0  # only with 8-bit inputs: it divides the epilogue's result
