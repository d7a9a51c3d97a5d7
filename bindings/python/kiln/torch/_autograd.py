"""The three passes as differentiable operations. Each one's gradients are the other two."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from kiln.torch import _private
from kiln.torch._operators import (
    BIAS_GRAD,
    FORWARD,
    INPUT_GRAD,
    WEIGHT_GRAD,
    Step,
    Tensors,
    autocast,
    convolution,
    launch,
    pair,
)

Context = Any

# The first and second operands of each pass.
_READS = {FORWARD: "xw", INPUT_GRAD: "yw", WEIGHT_GRAD: "xy"}


def needs_gradient(tensors: Tensors) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
        if _private.in_torch_func():  # vmap's tensors hide requires_grad
            return True
    return _private.in_forward_mode()


def with_format(step: Step, first: Tensor, second: Tensor) -> Step:
    """Inductor may change the stride of an axis of size 1, so a graph can't leave this open."""
    if step.channels_last is not None:
        return step
    last = first.dim() > 3 and first.dtype != torch.float64
    last = last and any(t.stride(1) < max(t.stride()[2:]) for t in (first, second))
    return Step(step.output, step.window, step.shape, step.activation, bool(last), step.wide)


def apply(step: Step, *tensors: Any) -> Tensor:  # noqa: ANN401
    """One pass on first, second, bias and residual."""
    if torch.compiler.is_compiling() or _private.is_jit_tracing():
        if _private.in_forward_mode():  # the operator would drop its tangents without a word
            raise NotImplementedError("Kiln's forward-mode gradients can't be compiled")
        return convolution(*tensors, *with_format(step, *tensors[:2]).flatten())
    cast = autocast(step, tensors)
    if not needs_gradient(cast):
        return launch(convolution, step, cast)
    # The step goes wrapped, or torch.func would take the tuple apart.
    if not _private.in_torch_func():
        return _apply_plainly(*cast, SimpleNamespace(step=step))
    if _private.in_functionalize():  # which takes no autograd functions
        return convolution(*cast, *step.flatten())
    return _Pass.apply(*cast, SimpleNamespace(step=step))


def apply_pair(step: Step, *tensors: Any) -> Tensor:  # noqa: ANN401
    """Not differentiable."""
    if torch.compiler.is_compiling() or _private.is_jit_tracing():
        return pair(*tensors, *with_format(step, *tensors[:2]).flatten())
    return launch(pair, step, autocast(step, tensors))


def _remember(ctx: Context, step: Step, tensors: Tensors, output: Tensor) -> None:
    first, second, bias = tensors[:3]
    ctx.step = with_format(step, first, second)
    ctx.shapes = first.shape, second.shape
    ctx.wide, ctx.bias_type = second.dtype != first.dtype, None if bias is None else bias.dtype
    saved = [first, second, None if step.activation == "identity" else output]
    if _private.in_forward_mode():
        ctx.save_for_forward(*saved)
    if not _private.in_torch_func():  # each operand is needed only for the other's gradient
        needed = ctx.needs_input_grad
        saved[:2] = first if needed[1] else None, second if needed[0] else None
    ctx.save_for_backward(*saved)


def _through_activation(step: Step, grad: Tensor, output: Tensor) -> Tensor:
    if step.activation == "identity":
        return grad
    if step.activation == "relu":
        return torch.ops.aten.threshold_backward.default(grad, output, 0)
    raise NotImplementedError(f"a fused {step.activation} has no gradient; trace with gradients on")


def _bias_gradient(step: Step, grad: Tensor, dtype: torch.dtype) -> Tensor:
    if not step.channels_last or type(grad) is not Tensor or needs_gradient((grad,)):
        return grad.sum([0, *range(2, grad.dim())], dtype=dtype)
    sums = Step(BIAS_GRAD, step.window, None, "identity", True, dtype != grad.dtype)
    return launch(convolution, sums, (grad, grad, None, None))


def _gradients(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
    step, needed, (first, second, output) = ctx.step, ctx.needs_input_grad, ctx.saved_tensors
    grad = _through_activation(step, grad, output)
    names = _READS[step.output]
    known = {names[0]: first, names[1]: second, step.output: grad}
    results: list[Tensor | None] = [None] * len(needed)
    for index, name in enumerate(names):
        if needed[index]:
            shape = None if name == FORWARD else tuple(ctx.shapes[index])
            wide = ctx.wide and name == WEIGHT_GRAD
            gradient = Step(name, step.window, shape, "identity", step.channels_last, wide)
            with _private.below_autocast():
                results[index] = apply(gradient, *(known[n] for n in _READS[name]), None, None)
    if ctx.bias_type is not None and needed[2]:
        results[2] = _bias_gradient(step, grad, ctx.bias_type)
    if needed[3]:
        results[3] = grad
    return tuple(results)


class _Pass(torch.autograd.Function):
    """The operator's own rule serves traced graphs, but neither forward mode nor torch.func."""

    generate_vmap_rule = True
    backward = staticmethod(_gradients)

    @staticmethod
    def forward(*arguments: Any) -> Tensor:  # noqa: ANN401
        return launch(convolution, arguments[4].step, arguments[:4])

    @staticmethod
    def setup_context(ctx: Context, inputs: Sequence[Any], output: Tensor) -> None:
        _remember(ctx, inputs[4].step, inputs, output)

    @staticmethod
    def jvp(ctx: Context, *tangents: Any) -> Tensor:  # noqa: ANN401
        first, second, output = ctx.saved_tensors
        linear = ctx.step._replace(activation="identity")
        total = apply(linear, tangents[0], second, *tangents[2:4])
        total = total + apply(linear, first, tangents[1], None, None)
        return _through_activation(ctx.step, total, output)


_apply_plainly = _private.plain_apply(_Pass)


def _setup_context(ctx: Context, inputs: Sequence[Any], output: Tensor) -> None:
    _remember(ctx, Step.unflatten(inputs[4:]), inputs, output)


torch.library.register_autograd(convolution, _gradients, setup_context=_setup_context)
