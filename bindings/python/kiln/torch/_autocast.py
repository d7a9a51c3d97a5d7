"""Casts as autocast does for PyTorch's own convolutions, in fewer launches and autograd nodes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from kiln.torch._passes import Context, apply, eager_gradients, remember, runner_for
from kiln.torch._plans import Step

_NARROW = {torch.float16: Tensor.half, torch.bfloat16: Tensor.bfloat16}


def _cast(tensor: Tensor | None, dtype: torch.dtype) -> Any:  # noqa: ANN401
    """Vectors in f32 stay so: the kernels take them, which saves a launch."""
    if tensor is None or (own := tensor.dtype) == dtype or own == torch.float64:
        return tensor
    if own.is_floating_point and (own != torch.float32 or tensor.dim() != 1):
        return tensor.to(dtype=dtype)
    return tensor


def autocast(*tensors: Tensor | None) -> Sequence[Any]:
    if not torch.is_autocast_enabled():
        return tensors
    dtype = torch.get_autocast_dtype("cuda")
    return [_cast(tensor, dtype) for tensor in tensors]


def apply_with_autocast(
    step: Step, first: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None = None
) -> Tensor:
    """apply(), for a pass whose second operand is the weight."""
    if not torch.is_autocast_enabled():
        return apply(step, first, weight, bias, residual)
    dtype = torch.get_autocast_dtype("cuda")
    bias, residual = _cast(bias, dtype), _cast(residual, dtype)
    if _trains_in_f32(weight) and dtype in _NARROW and forward_ad._current_level < 0:
        run = runner_for((first, weight, bias, residual))
        if run is not None:
            first = first if _trains_in_f32(first) else _cast(first, dtype)
            return _apply_casting(first, weight, bias, residual, step, run, _NARROW[dtype])[0]
    return apply(step, _cast(first, dtype), _cast(weight, dtype), bias, residual)


def _trains_in_f32(tensor: Tensor) -> bool:
    return bool(tensor.requires_grad and tensor.dtype == torch.float32 and torch.is_grad_enabled())


class _Casting(torch.autograd.Function):
    """A pass with its casts. The weight's gradient is then written in f32 from the start.

    The copies are outputs too, which keeps a second derivative's way back to the originals.
    """

    @staticmethod
    def forward(ctx: Context, *arguments: Any) -> tuple[Tensor | None, ...]:  # noqa: ANN401
        first, weight, bias, residual, step, run, narrow = arguments
        copy = narrow(first) if first.dtype is torch.float32 else None
        tensors = first if copy is None else copy, narrow(weight), bias, residual
        output = run(step, tensors)
        remember(ctx, step, tensors, output, torch.float32)
        ctx.set_materialize_grads(False)
        return output, copy, tensors[1]

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None, *of_copies: Any) -> tuple[Any, ...]:  # noqa: ANN401
        # Autograd widens whichever of these is still in 16 bits.
        gradients = [None] * 4 if grad is None else eager_gradients(ctx, grad)
        for index, more in enumerate(of_copies):
            if more is not None:
                gradients[index] = more if gradients[index] is None else gradients[index] + more
        return *gradients, None, None, None


_apply_casting = super(torch.autograd.Function, _Casting).apply
