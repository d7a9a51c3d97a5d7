"""kiln::quantized_convolution: a layer whose inputs have 8 bits, with its scales."""

import math
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from kiln.torch._autograd import needs_gradient, with_format
from kiln.torch._operators import STEP_SCHEMA, Step, fake_convolution, launch

Scale: TypeAlias = Tensor | float | None

EIGHT_BIT = frozenset({torch.float8_e4m3fn, torch.float8_e5m2, torch.int8})
_OUTPUTS = {
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "e4m3",
    torch.int8: "i8",
    torch.int32: "i32",
}


class Quantization(NamedTuple):
    """The arguments of `conv` that only 8-bit layers have."""

    x_scale: Scale = None
    weight_scale: Scale = None
    residual_scale: Scale = None
    output_scale: Scale = None
    output_dtype: torch.dtype | None = None
    amax: Tensor | None = None


_library = torch.library.Library("kiln", "FRAGMENT")
_library.define(
    "quantized_convolution(Tensor first, Tensor second, Tensor? bias, Tensor? residual, "
    "Tensor? x_scale, Tensor? weight_scale, Tensor? residual_scale, Tensor? output_scale, "
    f"Tensor(a!)? amax, float alpha, float beta, float divisor, str type, {STEP_SCHEMA}) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
quantized_convolution = torch.ops.kiln.quantized_convolution.default


def _fake(*arguments: Any) -> Tensor:  # noqa: ANN401
    dtype = next(dtype for dtype, name in _OUTPUTS.items() if name == arguments[12])
    return torch.empty_like(fake_convolution(*arguments[:4], *arguments[13:]), dtype=dtype)


torch.library.register_fake(quantized_convolution, _fake, lib=_library)


def _number(name: str, scale: Scale) -> float:
    """The part of a scale that the host gives."""
    if scale is None or isinstance(scale, Tensor):
        return 1.0
    if not isinstance(scale, (int, float)):
        raise TypeError(f"{name} must be a tensor or a number, but is {type(scale).__name__}")
    if not 0 < scale < math.inf:
        raise ValueError(f"{name} must be positive and finite, but is {scale}")
    return float(scale)


def apply_quantized(
    step: Step,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    given: Quantization,
) -> Tensor:
    if x.dtype not in EIGHT_BIT:
        name = next(n for n, value in zip(given._fields, given, strict=True) if value is not None)
        raise TypeError(f"{name} is for an x of float8 or int8, but x is {x.dtype}")
    if residual is None and given.residual_scale is not None:
        raise ValueError("residual_scale is given, but no residual")
    dtype = given.output_dtype or (torch.float32 if residual is None else residual.dtype)
    if dtype not in _OUTPUTS:
        names = ", ".join(map(str, _OUTPUTS))
        raise TypeError(f"the output's type must be one of {names}, but is {dtype}")
    scales = given[:4]
    x_scale, weight_scale, beta, divisor = map(_number, given._fields, scales)
    tensors = [x, weight, bias, residual, *(s if isinstance(s, Tensor) else None for s in scales)]
    if needs_gradient(tensors):
        raise RuntimeError("8-bit layers have no gradients: detach, or use torch.no_grad()")
    numbers = x_scale * weight_scale, 0.0 if residual is None else beta, divisor
    arguments = *tensors, given.amax, *numbers, _OUTPUTS[dtype]
    if torch.compiler.is_compiling():
        return quantized_convolution(*arguments, *with_format(step, x, weight).flatten())
    return launch(quantized_convolution, step, arguments)
