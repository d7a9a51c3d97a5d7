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
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad

from kiln.torch import _running
from kiln.torch._plans import BIAS_GRAD, FORWARD, WEIGHT_GRAD, Step
from kiln.torch._running import NAMES, Tensors
from kiln.torch._window import Window

Context = Any
Gradients = list[Tensor | None]
Run = Callable[[Step, Tensors], Tensor]
_PLAIN = (Tensor, torch.nn.Parameter)


def runner_for(tensors: Tensors) -> Run | None:
    """What runs a pass on these tensors, or None if PyTorch is tracing and must see an operator."""
    if torch.compiler.is_dynamo_compiling() or torch._C._are_functorch_transforms_active():
        return None
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _PLAIN or tensor.is_meta):
            # A dry run goes the eager way, so that it finds the same plans.
            return _pretend if type(tensor) is FakeTensor and _running.is_recording() else None
    return None if torch._C._len_torch_dispatch_stack() or torch._C._is_tracing() else _running.run


def _pretend(step: Step, tensors: Tensors) -> Tensor:
    with next(t for t in tensors if isinstance(t, FakeTensor)).fake_mode:
        return _running.pretend(step, tensors)


def needs_gradient(tensors: Tensors) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
        if torch._C._are_functorch_transforms_active():  # vmap's tensors hide requires_grad
            return True
    return bool(forward_ad._current_level >= 0)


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


def _define(name: str, tensors: str, arrange: Callable[[Tensors], Tensors]) -> Any:  # noqa: ANN401
    count = tensors.count("Tensor")

    def by(run: Run) -> Callable[..., Tensor]:
        return lambda *arguments: run(_unflatten(arguments[count:]), arrange(arguments[:count]))

    schema = (
        f"({tensors}, str output, int[] stride, int[] low, int[] high, int[] dilation, "
        "int groups, SymInt[]? shape, str activation) -> Tensor"
    )
    operator = torch.library.custom_op(name, by(_running.run), mutates_args=(), schema=schema)
    operator.register_fake(by(_running.pretend))
    return operator


def _with_no_residual(pair: Tensors) -> Tensors:
    return *pair[:3], None, *pair[3:]


_convolution = _define(
    "kiln::convolution", "Tensor first, Tensor second, Tensor? bias, Tensor? residual", tuple
)
_pair = _define(
    "kiln::convolution_pair",
    "Tensor x, Tensor w0, Tensor? bias0, Tensor? scale0, Tensor w1, Tensor? bias1",
    _with_no_residual,
)


def apply(
    step: Step,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """One pass. Its operands are two of x, w and y, as NAMES lists them."""
    tensors = (first, second, bias, residual)
    run = runner_for(tensors)
    if run is None:
        return _apply_traced(step, *tensors)
    if needs_gradient(tensors):
        return _apply_with_gradient(first, second, bias, residual, step, run)
    return run(step, tensors)


def apply_pair(step: Step, *tensors: Tensor | None) -> Tensor:
    """Not differentiable. The tensors are those of kiln::convolution_pair."""
    run = runner_for(tensors)
    if run is None:
        return torch.ops.kiln.convolution_pair(*tensors, *_flatten(step))
    return run(step, _with_no_residual(tensors))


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


def remember(
    ctx: Context, step: Step, tensors: Sequence[Any], output: Tensor, dw: torch.dtype | None = None
) -> None:
    """`dw` is the type of the weight's gradient, where that isn't the weight's own."""
    first, second, bias = tensors[:3]
    bias_type = None if bias is None else bias.dtype
    ctx.about = step, (first.shape, second.shape), bias_type, output.is_contiguous(), dw
    # Each operand is needed only for the other's gradient.
    needed = ctx.needs_input_grad
    ctx.save_for_backward(
        first if needed[1] else None,
        second if needed[0] else None,
        None if step.activation == "identity" else output,
    )


def _gradients(
    ctx: Context, saved: Tensors, grad: Tensor, compute: Callable[..., Tensor], direct: bool = False
) -> Gradients:
    """Of first, second, bias and residual. If `direct`, `compute` is a Run, and records nothing."""
    step, shapes, bias_type, channels_first, dw = ctx.about
    needed = ctx.needs_input_grad
    if step.activation == "relu":
        grad = torch.ops.aten.threshold_backward.default(grad, saved[2], 0)
    elif step.activation != "identity":
        raise NotImplementedError(
            f"a fused {step.activation} has no gradient; trace with gradients on"
        )
    names = NAMES[step.output]
    known = {names[0]: saved[0], names[1]: saved[1], step.output: grad}
    results = [None, None, None, grad if needed[3] else None]
    for index in (0, 1):
        if needed[index]:
            name = names[index]
            shape = None if name == FORWARD else tuple(shapes[index])
            dtype = dw if direct and name == WEIGHT_GRAD else None
            gradient = Step(name, step.window, shape, "identity", dtype)
            inputs = known[NAMES[name][0]], known[NAMES[name][1]]
            results[index] = compute(gradient, inputs) if direct else compute(gradient, *inputs)
    if bias_type is not None and needed[2]:
        if direct and not channels_first:
            results[2] = compute(Step(BIAS_GRAD, step.window, None, "identity", bias_type), (grad,))
        else:
            results[2] = grad.sum([0, *range(2, grad.dim())], dtype=bias_type)
    return results


def eager_gradients(ctx: Context, grad: Tensor) -> Gradients:
    saved = ctx.saved_tensors
    # A vectorised Jacobian sends many gradients at once, and they have no one address.
    if not torch.compiler.is_dynamo_compiling() and not torch._C._has_storage(grad):
        return _gradients(ctx, saved, grad, _apply_traced)
    grad = _like_output(ctx, grad)
    tensors = grad, saved[0], saved[1]
    run = runner_for(tensors)
    if run is None or needs_gradient(tensors):
        return _gradients(ctx, saved, grad, apply)
    return _gradients(ctx, saved, grad, run, direct=True)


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
        tensors, (step, run) = arguments[:4], arguments[4:]
        output = run(step, tensors)
        remember(ctx, step, tensors, output)
        if forward_ad._current_level >= 0:
            ctx.save_for_forward(*tensors[:2], output)
        return output

    @staticmethod
    def jvp(ctx: Context, *tangents: Any) -> Tensor:  # noqa: ANN401
        return _tangent(ctx, tangents, apply)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *eager_gradients(ctx, grad), None, None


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
        bias_type = None if bias is None else bias.dtype
        ctx.about = step, (first.shape, second.shape), bias_type, None, None
        saved = first, second, None if step.activation == "identity" else output
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)

    @staticmethod
    def jvp(ctx: Context, *tangents: Any) -> Tensor:  # noqa: ANN401
        return _tangent(ctx, tangents, _apply_traced)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, ctx.saved_tensors, grad, _apply_traced), None


def _setup_context(ctx: Context, inputs: Sequence[Any], output: Tensor) -> None:
    remember(ctx, _unflatten(inputs[4:]), inputs, output)


def _operator_gradients(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
    gradients = _gradients(ctx, ctx.saved_tensors, _like_output(ctx, grad), apply)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - 4)


_convolution.register_autograd(_operator_gradients, setup_context=_setup_context)
