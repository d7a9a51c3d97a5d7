"""The kiln:: operators: their schemas, and their rules for tracing, autocast and vmap.

Their kernels are in bindings/pytorch/operators.cpp, and their gradients in _autograd.py.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import kiln
from kiln._kiln import Route
from kiln.torch import _private
from kiln.torch._window import Ints, Window, output_shape, pointwise

Tensors = Sequence[Any]  # each a Tensor, or None

# A pass goes by the operand that it writes.
FORWARD, INPUT_GRAD, WEIGHT_GRAD, BIAS_GRAD = "y", "x", "w", "bias"


class Step(NamedTuple):
    """What to compute, apart from the tensors."""

    output: str
    window: Window
    shape: Ints | None = None  # a gradient's
    activation: str = "identity"
    channels_last: bool | None = None  # the result's format; by default, as the operands suggest
    wide: bool = False  # a parameter's gradient is f32 beside 16-bit inputs

    def flatten(self) -> tuple[Any, ...]:
        # Under torch.jit.trace, sizes are tensors.
        shape = self.shape and [int(n) if isinstance(n, Tensor) else n for n in self.shape]
        return self[0], *self[1], shape, self[3], self[4], self[5]

    @classmethod
    def unflatten(cls, arguments: Sequence[Any]) -> "Step":
        output, stride, low, high, dilation, groups, shape, *rest = arguments
        window = Window(tuple(stride), tuple(low), tuple(high), tuple(dilation), groups)
        return cls(output, window, shape and tuple(shape), *rest)


STEP_SCHEMA = (
    "str output, int[] stride, int[] low, int[] high, int[] dilation, int groups, "
    "SymInt[]? shape, str activation, bool? channels_last=None, bool wide=False"
)
_library = torch.library.Library("kiln", "FRAGMENT")
for _signature in (
    "convolution(Tensor first, Tensor second, Tensor? bias, Tensor? residual",
    "convolution_pair(Tensor x, Tensor w0, Tensor? bias0, Tensor? scale0, Tensor w1, Tensor? bias1",
):
    _library.define(f"{_signature}, {STEP_SCHEMA}) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
Route.attach(str(torch.__version__))

convolution = torch.ops.kiln.convolution.default
pair = torch.ops.kiln.convolution_pair.default


def launch(operator: Any, step: Step, tensors: Tensors) -> Tensor:  # noqa: ANN401
    """Below autograd and autocast, whose Python would take longer than the kernel."""
    try:
        with _private.below_autograd():
            return operator(*tensors, *step.flatten())
    except RuntimeError:
        try:
            Route.raise_operator_error()
        except kiln.Error as error:
            if step.output == FORWARD:  # a bad shape is better explained in PyTorch's terms
                output_shape(tensors[0].shape, tensors[1].shape, step.window)
            short = error.code == "out of memory" and error.driver_result is None
            raise (torch.OutOfMemoryError(str(error)) if short else error) from None
        raise


def _new_result(step: Step, first: Tensor, second: Tensor, shape: Sequence[int]) -> Tensor:
    last = step.channels_last
    if last is None:
        formats = {_private.suggest_memory_format(tensor) for tensor in (first, second)}
        last = first.dtype != torch.float64 and formats != {torch.contiguous_format}
    order = [0, *range(2, len(shape)), 1] if last and len(shape) > 1 else list(range(len(shape)))
    dtype = torch.float32 if step.wide else first.dtype
    return torch.empty_permuted(shape, order, dtype=dtype, device=first.device)


def fake_convolution(first: Tensor, second: Tensor, *rest: Any) -> Tensor:  # noqa: ANN401
    step = Step.unflatten(rest[2:])
    if step.output == FORWARD:
        return _new_result(
            step, first, second, output_shape(first.shape, second.shape, step.window)
        )
    return _new_result(step, first, second, step.shape or first.shape[1:2])


def _fake_pair(x: Tensor, w0: Tensor, *rest: Any) -> Tensor:  # noqa: ANN401
    step, w1 = Step.unflatten(rest[4:]), rest[2]
    middle = output_shape(x.shape, w0.shape, step.window)
    return _new_result(step, x, w0, output_shape(middle, w1.shape, pointwise(x.dim() - 2)))


def autocast(step: Step, tensors: Tensors) -> Tensors:
    """Casts as for F.conv2d, except what the kernels take in f32.

    That is a bias or scale, and a weight that is being trained, whose gradient is then never
    rounded to 16 bits.
    """
    device = "cuda" if tensors[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return tensors
    dtype, trains = torch.get_autocast_dtype(device), torch.is_grad_enabled()

    def cast(index: int, tensor: Tensor | None) -> Tensor | None:
        if tensor is None or tensor.dtype == torch.float64 or not tensor.is_floating_point():
            return tensor
        trained = index == 1 and step.output != WEIGHT_GRAD and trains and tensor.requires_grad
        stays = tensor.dtype == torch.float32 and (trained or tensor.dim() == 1)
        return tensor if stays else tensor.to(dtype)

    return [cast(index, tensor) for index, tensor in enumerate(tensors)]


def _autocast_rule(operator: Any, count: int, *arguments: Any) -> Tensor:  # noqa: ANN401
    tensors = autocast(Step.unflatten(arguments[count:]), arguments[:count])
    with _private.below_autocast():
        return operator(*tensors, *arguments[count:])


def _by_item(tensor: Tensor | None, dim: int | None, count: int) -> Any:  # noqa: ANN401
    if tensor is None:
        return None
    return tensor.expand(count, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def _vmap_convolution(info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[Tensor, int]:  # noqa: ANN401
    """One call for all items: as a larger batch if they share the parameters, or else as groups."""
    step, count = Step.unflatten(arguments[4:]), info.batch_size
    shared = step.output in (FORWARD, INPUT_GRAD) and dims[1] is None and dims[2] is None
    axes: Sequence[int | None] = (0, None, None, 0)
    if not shared:
        axes = 1, 1 if step.output in (WEIGHT_GRAD, BIAS_GRAD) else 0, 0, 1
        step = step._replace(window=step.window._replace(groups=step.window.groups * count))

    def fold(tensor: Tensor | None, dim: int | None, axis: int | None) -> Tensor | None:
        if tensor is None or axis is None:
            return tensor
        return _by_item(tensor, dim, count).movedim(0, axis).flatten(axis, axis + 1)

    axis = 0 if shared or step.output in (WEIGHT_GRAD, BIAS_GRAD) else 1
    if step.shape:
        shape = (size * count if i == axis else size for i, size in enumerate(step.shape))
        step = step._replace(shape=tuple(shape))
    result = convolution(*map(fold, arguments[:4], dims, axes), *step.flatten())
    return result.unflatten(axis, (count, result.shape[axis] // count)), axis


def scaled(weight: Tensor, scale: Tensor | None) -> Tensor:
    if scale is None:
        return weight
    return (weight * scale.view(*scale.shape, *[1] * (weight.dim() - scale.dim()))).to(weight.dtype)


def _vmap_pair(info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[Tensor, int]:  # noqa: ANN401
    """As two convolutions."""
    x, w0, bias0, scale, w1, bias1 = arguments[:6]
    step, w0_dim = Step.unflatten(arguments[6:]), dims[1]
    if w0_dim is not None or dims[3] is not None:
        count, w0_dim = info.batch_size, 0
        w0, scale = _by_item(w0, dims[1], count), _by_item(scale, dims[3], count)
    first = x, scaled(w0, scale), bias0, None, *step.flatten()
    middle, dim = _vmap_convolution(info, (dims[0], w0_dim, dims[2], None), *first)
    step = step._replace(window=pointwise(len(step.window.stride)))
    return _vmap_convolution(
        info, (dim, *dims[4:6], None), middle, w1, bias1, None, *step.flatten()
    )


for _operator, _count, _fake, _vmap in (
    (convolution, 4, fake_convolution, _vmap_convolution),
    (pair, 6, _fake_pair, _vmap_pair),
):
    torch.library.register_fake(_operator, _fake, lib=_library)
    torch.library.register_vmap(_operator, _vmap, lib=_library)
    for _key in ("AutocastCUDA", "AutocastCPU"):
        _library.impl(_operator, partial(_autocast_rule, _operator, _count), _key)
