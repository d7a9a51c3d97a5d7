"""The three passes as differentiable operations. Each one's gradients are the other two.

A call takes the cheapest of three ways that serves it: straight to its plan, through an autograd
function, or, only while PyTorch is tracing, through a registered operator.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from kiln.torch import _plans
from kiln.torch._plans import Operands, Step
from kiln.torch._window import Window

Context = Any
Gradients = tuple[Tensor | None, ...]
# The operand that is written, and the names of those that an operator's four tensors stand for.
FORWARD, INPUT_GRAD, WEIGHT_GRAD = "y", "x", "w"
_NAMES = {
    FORWARD: ("x", "w", "bias", "residual"),
    INPUT_GRAD: ("y", "w", "bias", "residual"),
    WEIGHT_GRAD: ("x", "y", "bias", "residual"),
}
_PAIR_NAMES = ("x", "w", "bias", "scale", "w1", "bias1")
_PLAIN = (Tensor, torch.nn.Parameter)


def is_tracing(tensors: Sequence[Tensor | None]) -> bool:
    if torch.compiler.is_compiling():
        return True
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _PLAIN or tensor.is_meta):
            return True
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


def needs_gradient(tensors: Sequence[Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return bool(forward_ad._current_level >= 0)


def _named(names: Sequence[str], tensors: Sequence[Tensor | None]) -> Operands:
    operands = {names[0]: tensors[0], names[1]: tensors[1]}
    for index in range(2, len(tensors)):
        if tensors[index] is not None:
            operands[names[index]] = tensors[index]
    return operands


def _flatten(step: Step) -> tuple[Any, ...]:
    *axes, groups = step.window
    return step.output, *map(list, axes), groups, step.shape and list(step.shape), step.activation


def _unflatten(arguments: Sequence[Any]) -> Step:
    output, *axes, groups, shape, activation = arguments
    stride, low, high, dilation = map(tuple, axes)
    window = Window(stride, low, high, dilation, groups)
    return Step(output, window, shape and tuple(shape), activation)


def _define(name: str, tensors: str, names: Callable[[Step], Sequence[str]]) -> Any:  # noqa: ANN401
    count = tensors.count("Tensor")

    def by(run: Callable[[Step, Operands], Tensor]) -> Callable[..., Tensor]:
        def call(*arguments: Any) -> Tensor:  # noqa: ANN401
            step = _unflatten(arguments[count:])
            return run(step, _named(names(step), arguments[:count]))

        return call

    schema = (
        f"({tensors}, str output, int[] stride, int[] low, int[] high, int[] dilation, "
        "int groups, SymInt[]? shape, str activation) -> Tensor"
    )
    operator = torch.library.custom_op(name, by(_plans.run), mutates_args=(), schema=schema)
    operator.register_fake(by(_plans.pretend))
    return operator


_convolution = _define(
    "kiln::convolution",
    "Tensor first, Tensor second, Tensor? bias, Tensor? residual",
    lambda step: _NAMES[step.output],
)
_pair = _define(
    "kiln::convolution_pair",
    "Tensor x, Tensor w0, Tensor? bias0, Tensor? scale0, Tensor w1, Tensor? bias1",
    lambda _: _PAIR_NAMES,
)


def apply(
    step: Step,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """One pass. Its operands are two of x, w and y, as _NAMES lists them."""
    tensors = (first, second, bias, residual)
    if is_tracing(tensors):
        return torch.ops.kiln.convolution(*tensors, *_flatten(step))
    if needs_gradient(tensors):
        return _Pass.apply(*tensors, step)
    return _plans.run(step, _named(_NAMES[step.output], tensors))


def apply_pair(step: Step, *tensors: Tensor | None) -> Tensor:
    """Not differentiable. The tensors are those of _PAIR_NAMES."""
    if is_tracing(tensors):
        return torch.ops.kiln.convolution_pair(*tensors, *_flatten(step))
    return _plans.run(step, _named(_PAIR_NAMES, tensors))


def _remember(ctx: Context, step: Step, tensors: Sequence[Any], output: Tensor) -> None:
    first, second, bias = tensors[:3]
    ctx.step = step
    ctx.shapes = tuple(first.shape), tuple(second.shape)
    ctx.is_packed = output.is_contiguous()
    ctx.bias_type = None if bias is None else bias.dtype
    # Each operand is needed only for the other's gradient.
    ctx.save_for_backward(
        first if second.requires_grad else None,
        second if first.requires_grad else None,
        None if step.activation == "identity" else output,
    )


def _gradients(ctx: Context, grad: Tensor) -> Gradients:
    """Of first, second, bias and residual."""
    step, needed = ctx.step, ctx.needs_input_grad
    first, second, output = ctx.saved_tensors
    # In the output's format, which the gradients then take too.
    last = torch.channels_last if grad.dim() == 4 else torch.channels_last_3d
    grad = grad.contiguous(memory_format=torch.contiguous_format if ctx.is_packed else last)
    if step.activation == "relu":
        grad = torch.ops.aten.threshold_backward(grad, output, 0)
    elif step.activation != "identity":
        raise NotImplementedError(
            f"a fused {step.activation} has no gradient; trace with gradients on"
        )
    names = _NAMES[step.output][:2]
    known = {names[0]: first, names[1]: second, step.output: grad}
    results: list[Tensor | None] = []
    for name, shape, wanted in zip(names, ctx.shapes, needed, strict=False):
        inputs = [known[other] for other in _NAMES[name][:2]]
        gradient = Step(name, step.window, None if name == FORWARD else shape)
        results.append(apply(gradient, *inputs) if wanted else None)
    others = [0, *range(2, grad.dim())]
    has_bias = ctx.bias_type is not None and needed[2]
    results.append(grad.sum(others, dtype=ctx.bias_type) if has_bias else None)
    return *results, grad if needed[3] else None


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, *arguments: Any) -> Tensor:  # noqa: ANN401
        *tensors, step = arguments
        output = _plans.run(step, _named(_NAMES[step.output], tensors))
        _remember(ctx, step, tensors, output)
        if forward_ad._current_level >= 0:
            ctx.save_for_forward(*tensors[:2], output)
        return output

    @staticmethod
    def jvp(ctx: Context, *tangents: Any) -> Tensor:  # noqa: ANN401
        first, second, output = ctx.saved_tensors
        linear = ctx.step._replace(activation="identity")
        total = apply(linear, tangents[0], second, *tangents[2:4]) + apply(
            linear, first, tangents[1]
        )
        return total if ctx.step == linear else torch.ops.aten.threshold_backward(total, output, 0)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        return *_gradients(ctx, grad), None


def _setup_context(ctx: Context, inputs: Sequence[Any], output: Tensor) -> None:
    _remember(ctx, _unflatten(inputs[4:]), inputs, output)


def _operator_gradients(ctx: Context, grad: Tensor) -> Gradients:
    return *_gradients(ctx, grad), *[None] * (len(ctx.needs_input_grad) - 4)


_convolution.register_autograd(_operator_gradients, setup_context=_setup_context)
