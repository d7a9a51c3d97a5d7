"""Moves a model's convolution modules to Kiln by changing their classes, so all else is kept."""

import functools
from typing import Any, TypeVar

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from kiln.torch._functional import conv, conv_transpose
from kiln.torch._precompile import ALLOWED, look_ahead

Model = TypeVar("Model", bound=nn.Module)


def _runs_on_kiln(x: Tensor) -> bool:
    return bool(x.is_cuda and x.is_floating_point())


class _OnKiln:
    """Marks the classes below. Any: the attributes are those of PyTorch's module."""


class _Conv(_OnKiln):
    def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not _runs_on_kiln(input):
            return super()._conv_forward(input, weight, bias)  # type: ignore[misc]
        padding = self.padding
        if self.padding_mode != "zeros":
            input = F.pad(input, self._reversed_padding_repeated_twice, mode=self.padding_mode)
            padding = 0
        output = conv(
            input,
            weight,
            bias,
            stride=self.stride,
            padding=padding,
            dilation=self.dilation,
            groups=self.groups,
        )
        look_ahead()
        return output


class _ConvTranspose(_OnKiln):
    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if not _runs_on_kiln(input) or self.padding_mode != "zeros":
            return super().forward(input, output_size)  # type: ignore[misc]
        size, axes = self.kernel_size, len(self.kernel_size)
        output = conv_transpose(
            input,
            self.weight,
            self.bias,
            stride=self.stride,
            padding=self.padding,
            output_padding=self._output_padding(
                input, output_size, self.stride, self.padding, size, axes, self.dilation
            ),
            dilation=self.dilation,
            groups=self.groups,
        )
        look_ahead()
        return output


class Conv1d(_Conv, nn.Conv1d): ...


class Conv2d(_Conv, nn.Conv2d): ...


class Conv3d(_Conv, nn.Conv3d): ...


class ConvTranspose1d(_ConvTranspose, nn.ConvTranspose1d): ...


class ConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d): ...


class ConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d): ...


_CLASSES: dict[type, type] = {
    ours.__bases__[1]: ours
    for ours in (Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d)
}


def _new_instance(original: type) -> object:
    return object.__new__(_on_kiln(original))


@functools.cache
def _on_kiln(original: type) -> type:
    """A user's subclass goes ahead of ours: its overrides win, and its super() is Kiln."""
    if original in _CLASSES:
        return _CLASSES[original]
    ours = next(_CLASSES[base] for base in original.__mro__ if base in _CLASSES)

    def reduce(module: nn.Module, _protocol: int) -> tuple[object, ...]:
        # Pickle couldn't find this class by its name.
        return _new_instance, (original,), module.__getstate__()

    return type(original.__name__, (original, ours), {"__reduce_ex__": reduce})


def accelerate(model: Model, *, precompile: bool = True) -> Model:
    """Puts the model's convolution modules on Kiln, in place, and returns it.

    Input that isn't on a CUDA device, or is complex, still goes to PyTorch. When a layer has to
    compile, a copy of the model runs on tensors with no data, so that the other layers can compile
    in parallel. `precompile=False` turns that off.
    """
    for module in model.modules():
        vars(module).pop(ALLOWED, None)
        if precompile and sum(isinstance(m, tuple(_CLASSES)) for m in module.modules()) > 1:
            vars(module)[ALLOWED] = True
        kind: Any = type(module)
        if not issubclass(kind, tuple(_CLASSES)) or issubclass(kind, _OnKiln):
            continue
        if parametrize.is_parametrized(module):
            # Its copies share its class, and PyTorch later falls back to that class's base.
            base = _on_kiln(kind.__bases__[0])
            module.__class__ = type(kind.__name__, (base,), dict(vars(kind)))
        else:
            module.__class__ = _on_kiln(kind)
        if getattr(module, "cls_to_become", None) in _CLASSES:
            module.cls_to_become = _on_kiln(module.cls_to_become)
    return model
