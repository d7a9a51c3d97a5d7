"""The public functions: PyTorch's argument forms, and unbatched input."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kiln.torch._autograd import apply, apply_pair, needs_gradient
from kiln.torch._operators import FORWARD, INPUT_GRAD, WEIGHT_GRAD, Step, scaled
from kiln.torch._quantized import Quantization, Scale, apply_quantized
from kiln.torch._window import (
    Axes,
    Padding,
    make_window,
    output_shape,
    per_axis,
    pointwise,
    transposed_shape,
)

# PyTorch's own, for training: only ReLU's gradient is found from the fused output.
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda v: v,
    "relu": F.relu,
    "clipped_relu": F.relu6,
    "leaky_relu": F.leaky_relu,
    "elu": F.elu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "gelu": F.gelu,
    "silu": F.silu,
}


def _activation(name: str | None) -> str:
    known = "identity" if name is None else "clipped_relu" if name == "relu6" else name
    if known not in _ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(_ACTIVATIONS)}, but is {name!r}")
    return known


def _forward_step(
    weight: Sequence[int],
    stride: Axes,
    padding: Padding,
    dilation: Axes,
    groups: int,
    name: str | None,
) -> Step:
    window = make_window(weight, stride, padding, dilation, groups)
    return Step(FORWARD, window, None, _activation(name))


_known_step = functools.lru_cache(maxsize=1024, typed=True)(_forward_step)


def _step(*arguments: Any) -> Step:  # noqa: ANN401
    """Remembered, since reading the arguments takes as long as a launch."""
    if torch.compiler.is_dynamo_compiling():
        return _forward_step(*arguments)
    try:
        return _known_step(*arguments)
    except TypeError:  # a list or a symbolic size has no hash
        return _forward_step(*arguments)


def _is_unbatched(x: Sequence[int], weight: Sequence[int]) -> bool:
    if len(weight) - len(x) not in (0, 1):
        raise RuntimeError(
            f"a weight of shape {tuple(weight)} takes {len(weight)} axes, or one fewer with no "
            f"batch, but got shape {tuple(x)}"
        )
    return len(x) < len(weight)


def _convolve(
    step: Step, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None = None
) -> Tensor:
    if step.activation in ("identity", "relu") or not needs_gradient((x, weight, bias, residual)):
        return apply(step, x, weight, bias, residual)
    plain = apply(Step(FORWARD, step.window), x, weight, bias, residual)
    return _ACTIVATIONS[step.activation](plain)


def _has_8_bits(x: Tensor, *quantization: object) -> bool:
    """Or is given what only such a layer takes."""
    for argument in quantization:
        if argument is not None:
            return True
    return x.dtype.itemsize == 1


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Axes = 1,
    padding: Padding = 0,
    dilation: Axes = 1,
    groups: int = 1,
    residual: Tensor | None = None,
    activation: str | None = None,
    x_scale: Scale = None,
    weight_scale: Scale = None,
    residual_scale: Scale = None,
    output_scale: Scale = None,
    output_dtype: torch.dtype | None = None,
    amax: Tensor | None = None,
) -> Tensor:
    """activation(convolution(x, weight) + bias + residual), over 1 to 3 spatial axes.

    The arguments from `x_scale` on are for float8 and int8 inputs. Each tensor then stands for its
    elements times its scale, and `amax` receives the largest magnitude that the output stands for.
    """
    filter_shape = weight.shape
    step = _step(filter_shape, stride, padding, dilation, groups, activation)
    unbatched = x.dim() != len(filter_shape) and _is_unbatched(x.shape, filter_shape)
    if unbatched:
        x = x.unsqueeze(0)
    if residual is not None:
        shape = output_shape(x.shape, filter_shape, step.window)
        residual = residual if residual.shape == shape else residual.expand(shape)
    rest = x_scale, weight_scale, residual_scale, output_scale, output_dtype, amax
    if _has_8_bits(x, *rest):
        y = apply_quantized(step, x, weight, bias, residual, Quantization(*rest))
    else:
        y = _convolve(step, x, weight, bias, residual)
    return y.squeeze(0) if unbatched else y


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Axes = 1,
    padding: Padding = 0,
    output_padding: Axes = 0,
    dilation: Axes = 1,
    groups: int = 1,
    x_scale: Scale = None,
    weight_scale: Scale = None,
    output_scale: Scale = None,
    output_dtype: torch.dtype | None = None,
    amax: Tensor | None = None,
) -> Tensor:
    """As F.conv_transpose1d, 2d and 3d. The arguments from `x_scale` on are as in `conv`."""
    window = make_window(weight.shape, stride, padding, dilation, groups)
    extra = per_axis(output_padding, len(window.stride), "output_padding", 0)
    unbatched = _is_unbatched(x.shape, weight.shape)
    if unbatched:
        x = x.unsqueeze(0)
    shape = transposed_shape(x.shape, weight.shape, window, extra)
    # Whole strides of output padding are the reach of more inputs, which are zeros.
    zeros: list[int] = []
    for axis, size in enumerate(extra):
        if size >= max(window.stride[axis], window.dilation[axis]):
            raise RuntimeError(
                f"output_padding must be less than the stride or the dilation, but is {extra}"
            )
        zeros = [0, size // window.stride[axis], *zeros]
    if max(zeros) > 0:
        x = F.pad(x, zeros)
    step = Step(INPUT_GRAD, window, shape)
    rest = x_scale, weight_scale, None, output_scale, output_dtype, amax
    if _has_8_bits(x, *rest):
        y = apply_quantized(step, x, weight, bias, None, Quantization(*rest))
    else:
        y = apply(step, x, weight, bias, None)
    return y.squeeze(0) if unbatched else y


def conv_input_grad(
    input_shape: Sequence[int],
    weight: Tensor,
    grad_output: Tensor,
    *,
    stride: Axes = 1,
    padding: Padding = 0,
    dilation: Axes = 1,
    groups: int = 1,
) -> Tensor:
    """As torch.nn.grad.conv2d_input."""
    window = make_window(weight.shape, stride, padding, dilation, groups)
    if not _is_unbatched(input_shape, weight.shape):
        return apply(Step(INPUT_GRAD, window, tuple(input_shape)), grad_output, weight, None, None)
    step = Step(INPUT_GRAD, window, (1, *input_shape))
    return apply(step, grad_output.unsqueeze(0), weight, None, None).squeeze(0)


def conv_weight_grad(
    x: Tensor,
    weight_shape: Sequence[int],
    grad_output: Tensor,
    *,
    stride: Axes = 1,
    padding: Padding = 0,
    dilation: Axes = 1,
    groups: int = 1,
) -> Tensor:
    """As torch.nn.grad.conv2d_weight."""
    window = make_window(weight_shape, stride, padding, dilation, groups)
    if _is_unbatched(x.shape, weight_shape):
        x, grad_output = x.unsqueeze(0), grad_output.unsqueeze(0)
    return apply(Step(WEIGHT_GRAD, window, tuple(weight_shape)), x, grad_output, None, None)


def conv_pair(
    x: Tensor,
    w0: Tensor,
    bias0: Tensor | None,
    w1: Tensor,
    bias1: Tensor | None,
    *,
    scale0: Tensor | float | None = None,
    stride: Axes = 1,
    padding: Padding = 0,
    activation: str | None = "relu",
) -> Tensor:
    """activation(conv(activation(scale0 * conv(x, w0) + bias0), w1) + bias1).

    `scale0` is a number, or one for each channel. `stride` and `padding` are the first one's.
    """
    scale: Tensor | None = None
    if isinstance(scale0, Tensor):
        scale = scale0.expand(w0.shape[0])
    elif scale0 is not None:
        scale = w0.new_full(w0.shape[:1], scale0, dtype=torch.promote_types(w0.dtype, torch.float))
    step = _step(w0.shape, stride, padding, 1, 1, activation)
    if w1.dim() != w0.dim():
        raise RuntimeError(f"w0 has {w0.dim()} axes, but w1 has {w1.dim()}")
    unbatched = _is_unbatched(x.shape, w0.shape)
    if unbatched:
        x = x.unsqueeze(0)
    if scale is not None and bias0 is not None and scale.dtype != bias0.dtype:
        wider = torch.promote_types(scale.dtype, bias0.dtype)
        scale, bias0 = scale.to(wider), bias0.to(wider)
    if needs_gradient((x, w0, bias0, scale, w1, bias1)):
        second = Step(FORWARD, pointwise(w1.dim() - 2), None, step.activation)
        y = _convolve(second, _convolve(step, x, scaled(w0, scale), bias0), w1, bias1)
    else:
        y = apply_pair(step, x, w0, bias0, scale, w1, bias1)
    return y.squeeze(0) if unbatched else y
