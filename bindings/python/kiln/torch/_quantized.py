"""kiln::quantized_convolution: a layer whose inputs have 8 bits, with its scales."""

import math
import numbers
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from kiln.torch import _private
from kiln.torch._autograd import needs_gradient, with_format
from kiln.torch._operators import INPUT_GRAD, STEP_SCHEMA, Step, fake_convolution, launch

Scale: TypeAlias = Tensor | float | None

_FILTERS = {  # for each type of x
    torch.float8_e4m3fn: torch.float8_e4m3fn,
    torch.float8_e5m2: torch.float8_e4m3fn,
    torch.int8: torch.int8,
}
_INPUTS = "float8_e4m3fn, float8_e5m2 or int8"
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


def _fake(*arguments: Any) -> Tensor:  # noqa: ANN401
    output, *step = arguments[12 if isinstance(arguments[8], Tensor) else 11 :]  # with amax?
    dtype = next(dtype for dtype, name in _OUTPUTS.items() if name == output)
    return torch.empty_like(fake_convolution(*arguments[:4], *step), dtype=dtype)


def _define(name: str, written: str = "") -> Any:  # noqa: ANN401
    _library.define(
        f"{name}(Tensor first, Tensor second, Tensor? bias, Tensor? residual, Tensor? x_scale, "
        f"Tensor? weight_scale, Tensor? residual_scale, Tensor? output_scale, {written}"
        f"float alpha, float beta, float divisor, str type, {STEP_SCHEMA}) -> Tensor",
        tags=(torch.Tag.pt2_compliant_tag,),
    )
    torch.library.register_fake(f"kiln::{name}", _fake, lib=_library)
    return getattr(torch.ops.kiln, name).default


# They are two, since Inductor fails on an operator that may write a tensor and is given none.
_without_amax = _define("quantized_convolution")
_with_amax = _define("quantized_convolution_amax", "Tensor(a!) amax, ")


def _number(name: str, scale: Scale) -> float:
    """The part of a scale that the host gives."""
    if scale is None or isinstance(scale, Tensor):
        return 1.0
    if not isinstance(scale, numbers.Real):
        raise TypeError(f"{name} must be a tensor or a number, but is {type(scale).__name__}")
    if not 0 < (number := float(scale)) < math.inf:
        raise ValueError(f"{name} must be positive and finite, but is {scale}")
    return number


def _in_f32(name: str, number: float) -> float:
    limits = torch.finfo(torch.float32)
    if not limits.tiny <= number <= limits.max:
        raise ValueError(f"{name} is {number}, which is outside the range of f32")
    return number


def _check_transposed_scale(weight: Tensor, scale: Scale) -> None:
    """A reduction along the wrong axes has the right size, if both ends have as many channels."""
    if not isinstance(scale, Tensor) or scale.dim() != weight.dim():
        return
    if scale.shape[0] > 1 and weight.shape[1] > 1:
        raise ValueError(
            f"weight_scale of shape {tuple(scale.shape)} varies along the weight's first axis, "
            "which holds a transposed layer's input channels. Give one for each output channel"
        )


def apply_quantized(
    step: Step,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    given: Quantization,
) -> Tensor:
    if x.dtype.itemsize > 1:
        name = next(n for n, value in zip(given._fields, given, strict=True) if value is not None)
        raise TypeError(f"{name} is for an x of {_INPUTS}, but x is {x.dtype}")
    if x.dtype not in _FILTERS:
        raise TypeError(f"an x of 8 bits must be {_INPUTS}, but is {x.dtype}")
    if weight.dtype != (wanted := _FILTERS[x.dtype]):
        raise TypeError(
            f"with an x of {x.dtype} the weight must be {wanted}, but is {weight.dtype}"
        )
    if not isinstance(given.amax, (Tensor, type(None))):
        raise TypeError(f"amax must be a tensor, but is {type(given.amax).__name__}")
    if step.output == INPUT_GRAD:
        _check_transposed_scale(weight, given.weight_scale)
    if residual is None and given.residual_scale is not None:
        raise ValueError("residual_scale is given, but no residual")
    dtype = given.output_dtype or (torch.float32 if residual is None else residual.dtype)
    if dtype not in _OUTPUTS:
        names = ", ".join(map(str, _OUTPUTS))
        raise TypeError(f"the output's type must be one of {names}, but is {dtype!r}")
    scales = given[:4]
    x_scale, weight_scale, beta, divisor = map(_number, given._fields, scales)
    tensors = [x, weight, bias, residual, *(s if isinstance(s, Tensor) else None for s in scales)]
    if needs_gradient(tensors):
        if _private.in_torch_func():
            raise RuntimeError("8-bit layers have no vmap, or other transform of torch.func")
        raise RuntimeError("8-bit layers have no gradients: detach, or use torch.no_grad()")
    alpha = _in_f32("x_scale * weight_scale", x_scale * weight_scale)
    beta = 0.0 if residual is None else _in_f32("residual_scale", beta)
    operator, written = (_without_amax, []) if given.amax is None else (_with_amax, [given.amax])
    arguments = *tensors, *written, alpha, beta, divisor, _OUTPUTS[dtype]
    if torch.compiler.is_compiling():
        return operator(*arguments, *with_format(step, x, weight).flatten())
    return launch(operator, step, arguments)
