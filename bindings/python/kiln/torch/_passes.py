"""The three passes as differentiable operations. Each one's gradients are the other two.

A call takes the cheapest of three ways that serves it: straight to its plan, through an autograd
function, or, only while PyTorch is tracing, through a registered operator.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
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
    if torch.compiler.is_dynamo_compiling():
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
        if torch._C._are_functorch_transforms_active():  # vmap's tensors hide requires_grad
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
    # Under torch.jit.trace, sizes are tensors.
    shape = step.shape and [int(n) if isinstance(n, Tensor) else n for n in step.shape]
    return step.output, *map(list, axes), groups, shape, step.activation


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
        return _apply_traced(step, *tensors)
    if needs_gradient(tensors):
        return _apply_with_gradient(first, second, bias, residual, step)
    return _plans.run(step, _named(_NAMES[step.output], tensors))


def apply_pair(step: Step, *tensors: Tensor | None) -> Tensor:
    """Not differentiable. The tensors are those of _PAIR_NAMES."""
    if is_tracing(tensors):
        return torch.ops.kiln.convolution_pair(*tensors, *_flatten(step))
    return _plans.run(step, _named(_PAIR_NAMES, tensors))


def _apply_traced(
    step: Step,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    # A registered operator would drop its tangents without a word.
    tangents = forward_ad._current_level >= 0
    if torch.compiler.is_compiling():
        if tangents:
            raise NotImplementedError("Kiln's forward-mode gradients can't be compiled")
    elif tangents or _is_transforming():
        return _Transformable.apply(first, second, bias, residual, SimpleNamespace(step=step))
    return torch.ops.kiln.convolution(first, second, bias, residual, *_flatten(step))


def _is_transforming() -> bool:
    """Inside torch.func, apart from functionalize, which takes no autograd functions."""
    transform = _functorch.peek_interpreter_stack()
    return transform is not None and transform.key() != _functorch.TransformType.Functionalize


def _remember(ctx: Context, step: Step, tensors: Sequence[Any], output: Tensor) -> None:
    first, second, bias = tensors[:3]
    bias_type = None if bias is None else bias.dtype
    ctx.about = step, (first.shape, second.shape), bias_type, output.is_contiguous()
    # Each operand is needed only for the other's gradient.
    ctx.save_for_backward(
        first if second.requires_grad else None,
        second if first.requires_grad else None,
        None if step.activation == "identity" else output,
    )


def _gradients(ctx: Context, grad: Tensor, compute: Callable[..., Tensor]) -> Gradients:
    """Of first, second, bias and residual."""
    step, shapes, bias_type, _ = ctx.about
    needed = ctx.needs_input_grad
    first, second, output = ctx.saved_tensors
    if step.activation == "relu":
        grad = torch.ops.aten.threshold_backward.default(grad, output, 0)
    elif step.activation != "identity":
        raise NotImplementedError(
            f"a fused {step.activation} has no gradient; trace with gradients on"
        )
    names = _NAMES[step.output]
    known = {names[0]: first, names[1]: second, step.output: grad}
    results = [None, None, None, grad if needed[3] else None]
    for index in (0, 1):
        if needed[index]:
            name = names[index]
            gradient = Step(name, step.window, None if name == FORWARD else tuple(shapes[index]))
            inputs = _NAMES[name]
            results[index] = compute(gradient, known[inputs[0]], known[inputs[1]])
    if bias_type is not None and needed[2]:
        results[2] = grad.sum([0, *range(2, grad.dim())], dtype=bias_type)
    return tuple(results)


def _like_output(ctx: Context, grad: Tensor) -> Tensor:
    """In the output's memory format, which the gradients then take too."""
    if ctx.about[3]:
        return grad.contiguous()
    last = torch.channels_last if grad.dim() == 4 else torch.channels_last_3d
    return grad.contiguous(memory_format=last)


def _tangent(ctx: Context, tangents: Sequence[Any], compute: Callable[..., Tensor]) -> Tensor:
    first, second, output = ctx.saved_tensors
    step = ctx.about[0]
    linear = step._replace(activation="identity")
    total = compute(linear, tangents[0], second, *tangents[2:4])
    total = total + compute(linear, first, tangents[1])
    return total if step == linear else torch.ops.aten.threshold_backward(total, output, 0)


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
        return _tangent(ctx, tangents, apply)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        # A vectorised Jacobian sends many gradients at once, and they have no one address.
        if torch.compiler.is_dynamo_compiling() or torch._C._has_storage(grad):
            return *_gradients(ctx, _like_output(ctx, grad), apply), None
        return *_gradients(ctx, grad, _apply_traced), None


# Function.apply's own Python is all for torch.func, which never comes this way.
_apply_with_gradient = super(torch.autograd.Function, _Pass).apply


class _Transformable(torch.autograd.Function):
    """The same in the form that torch.func takes, which is too slow for every call.

    The step comes wrapped, or torch.func would take the tuple apart.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Tensor:  # noqa: ANN401
        return torch.ops.kiln.convolution(*arguments[:4], *_flatten(arguments[4].step))

    @staticmethod
    def setup_context(ctx: Context, inputs: Sequence[Any], output: Tensor) -> None:
        first, second, bias, step = *inputs[:3], inputs[4].step
        ctx.about = step, (first.shape, second.shape), None if bias is None else bias.dtype, None
        saved = first, second, None if step.activation == "identity" else output
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)

    @staticmethod
    def jvp(ctx: Context, *tangents: Any) -> Tensor:  # noqa: ANN401
        return _tangent(ctx, tangents, _apply_traced)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Gradients:
        return *_gradients(ctx, grad, _apply_traced), None


def _setup_context(ctx: Context, inputs: Sequence[Any], output: Tensor) -> None:
    _remember(ctx, _unflatten(inputs[4:]), inputs, output)


def _operator_gradients(ctx: Context, grad: Tensor) -> Gradients:
    gradients = _gradients(ctx, _like_output(ctx, grad), apply)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - 4)


_convolution.register_autograd(_operator_gradients, setup_context=_setup_context)
