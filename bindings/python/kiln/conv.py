"""Convolution plans. The classes mirror those of kiln/conv.h."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from kiln._kiln import (
    Plan,
    compile_async,
    find,
    layout_of,
    list_algorithms,
    output_shape,
    preload,
    rank,
    transposed_shape,
)
from kiln._records import Candidate, Found

__all__ = [
    "Candidate",
    "Epilogue",
    "Found",
    "Options",
    "Plan",
    "Problem",
    "Scalars",
    "Second",
    "Tensor",
    "Window",
    "compile_async",
    "find",
    "list_algorithms",
    "output_shape",
    "preload",
    "rank",
    "transposed_shape",
]

Axes = int | Sequence[int]  # a value for each spatial axis, or one for all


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
    stride: Axes = 1
    pad_low: Axes = 0
    pad_high: Axes | None = None  # pad_low by default
    dilation: Axes = 1
    groups: int = 1
    flip: bool = False


@dataclass(frozen=True)
class Epilogue:
    """out = activation(alpha * scale[k] * sum + beta * residual + gamma * bias[k])"""

    bias: bool = False
    scale: bool = False
    vector_type: str | None = None  # of bias and scale; the output's by default
    residual: Tensor | None = None
    activation: str = "identity"
    propagate_nan: bool = True
    expression: str = ""  # for the activation "expression"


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
    """The epilogue's numbers, which never cause a compile."""

    alpha: float = 1.0
    beta: float | None = None  # 1 with a residual, else 0
    gamma: float = 1.0
    coefficient: float | None = None
