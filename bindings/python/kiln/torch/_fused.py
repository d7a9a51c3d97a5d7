"""kiln::fused_convolution: a whole conv::Problem as one operator, for compiled graphs.

Its arguments are a list of tensors and one string of JSON, which the kernel parses only once. A
Layer makes both. Its parts mean what their namesakes in kiln/conv/{problem,fusion}.h do.
"""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from kiln.torch._window import Ints, Window, output_shape, transposed_shape

T = TypeVar("T")  # a tensor, or whatever stands for one, such as a node of a graph


@dataclass(frozen=True)
class Activation:
    name: str = "identity"  # as conv::to_string gives it: "relu", "clipped_relu", "expression"
    coefficient: float | None = None
    expression: str = ""


@dataclass
class Prologue(Generic[T]):
    """`a` and `b` are f32 (f64 in an f64 layer), and both of shape (C) or both (N, C)."""

    a: T | None = None
    b: T | None = None
    activation: Activation = Activation()


@dataclass
class Epilogue(Generic[T]):
    """activation(alpha * scale * sum + beta * residual + gamma * bias).

    `scale` and `bias` are of shape (K), and either both f32 or both of the layer's type. So are the
    weights and biases of the norms that follow. The residual has the output's type and shape.
    """

    scale: T | None = None
    bias: T | None = None
    residual: T | None = None
    alpha: float = 1.0
    beta: float = 1.0
    gamma: float = 1.0
    activation: Activation = Activation()
    residual_after_activation: bool = False


@dataclass
class Second(Generic[T]):
    """A 1x1 convolution of the first one's result."""

    weight: T
    epilogue: Epilogue[T] = field(default_factory=Epilogue)


@dataclass
class ChannelNorm(Generic[T]):
    norm: str = "rms"  # or "layer", "l2"
    weight: T | None = None
    bias: T | None = None
    activation: Activation = Activation()
    in_place: bool = False  # "y" is then the normalised tensor, and there is no "normalized"


@dataclass
class Statistics(Generic[T]):
    per: str = "channel"  # or "image", for results of shape (N, K)
    norm_groups: int = 0
    weight: T | None = None  # both or neither
    bias: T | None = None


@dataclass
class Derivative(Generic[T]):
    """Takes the output, a gradient, back through activation(a * raw + b) and the norm of `raw`.

    With `activated`, the activation's stored result gives the derivative, and a and b are unused.
    Both tensors have the output's type and shape. `a`, `b`, `mean` and `variance` are as
    `Statistics` gives them, all (K) or all (N, K). The parameters' gradients are of their type.
    """

    activation: Activation = Activation()  # not an expression
    raw: T | None = None
    activated: T | None = None
    a: T | None = None  # both or neither
    b: T | None = None
    norm_groups: int = 0  # if not zero, it needs `raw`, `mean` and `variance`
    mean: T | None = None
    variance: T | None = None
    weight: T | None = None
    bias_gradient: bool = False  # of the layer that made `raw`


@dataclass
class NormBackward(Generic[T]):
    """The incoming gradient g becomes p * g + q * (raw - mean) + r, the result "raw_gradient".

    That is `x`, or `weight` in a filter gradient.
    """

    raw: T
    mean: T
    p: T
    q: T
    r: T


@dataclass
class Quantization(Generic[T]):
    """x and the weight have 8 bits. The scales are f32, of shapes (1) and (K)."""

    output: str  # its type, as torch names it: "bfloat16"
    source_scale: T | None = None
    filter_scale: T | None = None

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.output)


@dataclass
class Layer(Generic[T]):
    """Each tuple has a value for every spatial axis, or is empty for the default."""

    x: T
    weight: T
    stride: Ints = ()
    pad_low: Ints = ()
    pad_high: Ints = ()  # pad_low
    dilation: Ints = ()
    groups: int = 1
    padding: str = "zeros"  # or "reflect", "replicate", "circular"; not if transposed
    upsample: Ints = ()  # not if transposed
    transposed: bool = False
    output_padding: Ints = ()  # less than the stride
    prologue: Prologue[T] | None = None
    epilogue: Epilogue[T] = field(default_factory=Epilogue)
    second: Second[T] | None = None  # not if transposed
    channel_norm: ChannelNorm[T] | None = None
    statistics: Statistics[T] | None = None
    derivative: Derivative[T] | None = None  # with none of the three parts above
    norm_backward: NormBackward[T] | None = None
    quantization: Quantization[T] | None = None  # with no prologue, and in no pair or gradient
    epsilon: float = 1e-5
    channels_last: bool = True  # the layout of the results, and the one that inputs are read in
    filter_gradient: bool = False  # `weight` is then the output's gradient
    wide: bool = False  # a filter gradient of 16-bit tensors is f32

    def results(self) -> list[str]:
        """The names of the operator's results, in order."""
        names = ["y"]
        if self.channel_norm and not self.channel_norm.in_place:
            names.append("normalized")
        if self.statistics:
            names += ["mean", "variance"]
            names += ["next_a", "next_b"] if self.statistics.norm_groups else []
        if self.derivative and self.derivative.norm_groups:
            names += ["norm_weight_gradient", "norm_bias_gradient", "next_p", "next_q", "next_r"]
        if self.derivative and self.derivative.bias_gradient:
            names.append("bias_gradient")
        if self.norm_backward:
            names.append("raw_gradient")
        return names

    def arguments(self) -> tuple[list[T], str]:
        """Those of `fused_convolution`."""
        tensors: list[T] = []
        return tensors, json.dumps(_encode(self, tensors), separators=(",", ":"), allow_nan=False)

    @staticmethod
    def from_arguments(tensors: Sequence[T], options: str) -> "Layer[T]":
        layer: Layer[T] = _decode(Layer, json.loads(options), tensors)
        return layer


_TENSORS = {"x", "weight", "a", "b", "scale", "bias", "residual"}
_TENSORS |= {"raw", "activated", "mean", "variance", "p", "q", "r", "source_scale", "filter_scale"}
_PARTS: dict[str, type] = {
    "activation": Activation,
    "prologue": Prologue,
    "epilogue": Epilogue,
    "second": Second,
    "channel_norm": ChannelNorm,
    "statistics": Statistics,
    "derivative": Derivative,
    "norm_backward": NormBackward,
    "quantization": Quantization,
}


def _encode(part: Any, tensors: list[Any]) -> dict[str, Any]:  # noqa: ANN401
    """Leaves out the defaults, and gives each tensor as its place in `tensors`."""
    fields: dict[str, Any] = {}
    for each in dataclasses.fields(part):
        value = getattr(part, each.name)
        if value is None:
            continue
        if each.name in _TENSORS:
            fields[each.name] = len(tensors)
            tensors.append(value)
        elif value != each.default:
            fields[each.name] = _encode(value, tensors) if each.name in _PARTS else value
    return fields


def _decode(kind: type, fields: dict[str, Any], tensors: Sequence[Any]) -> Any:  # noqa: ANN401
    def read(name: str, value: Any) -> Any:  # noqa: ANN401
        if name in _TENSORS:
            return tensors[value]
        if name in _PARTS:
            return _decode(_PARTS[name], value, tensors)
        return tuple(value) if isinstance(value, list) else value

    return kind(**{name: read(name, value) for name, value in fields.items()})


def _shape(layer: Layer[Tensor]) -> Ints:
    axes = layer.x.dim() - 2
    ones, zeros = (1,) * axes, (0,) * axes
    low = layer.pad_low or zeros
    window = Window(
        layer.stride or ones, low, layer.pad_high or low, layer.dilation or ones, layer.groups
    )
    x, weight = layer.x.shape, layer.weight.shape
    if layer.transposed:
        return transposed_shape(x, weight, window, layer.output_padding or zeros)
    grown = [size * times for size, times in zip(x[2:], layer.upsample or ones, strict=True)]
    batch, channels, *sizes = output_shape((*x[:2], *grown), weight, window)
    return (batch, layer.second.weight.shape[0] if layer.second else channels, *sizes)


def _new_results(
    tensors: Sequence[Tensor], options: str, shape: Sequence[int] | None = None
) -> list[Tensor]:
    """A gradient's shape is given, since it doesn't follow from the inputs."""
    layer = Layer.from_arguments(tensors, options)
    x, shape = layer.x, shape or _shape(layer)
    order = [0, *range(2, len(shape)), 1] if layer.channels_last else list(range(len(shape)))
    own = layer.quantization.dtype if layer.quantization else x.dtype

    def new(name: str) -> Tensor:
        wide = torch.promote_types(own, torch.float32)
        if name in ("y", "normalized"):
            dtype = wide if layer.wide else own
            return torch.empty_permuted(shape, order, dtype=dtype, device=x.device)
        if name == "raw_gradient":
            like = layer.weight if layer.filter_gradient else x
            return torch.empty_permuted(like.shape, order, dtype=x.dtype, device=x.device)
        per_image = layer.statistics and layer.statistics.per == "image"
        if layer.derivative and layer.derivative.mean is not None:
            per_image = name.startswith("next") and layer.derivative.mean.dim() == 2
        return x.new_empty(shape[:2] if per_image else shape[1:2], dtype=wide)

    return [new(name) for name in layer.results()]


def _run(
    tensors: Sequence[Tensor], options: str, shape: Sequence[int] | None = None
) -> list[Tensor]:
    """Compiled code never comes here: it allocates the results itself."""
    results = _new_results(tensors, options, shape)
    fused_convolution_out(tensors, results, options)
    return results


_library = torch.library.Library("kiln", "FRAGMENT")
_library.define(
    "fused_convolution(Tensor[] tensors, str options, SymInt[]? shape=None) -> Tensor[]"
)
_library.define("fused_convolution_out(Tensor[] tensors, Tensor(a!)[] results, str options) -> ()")

fused_convolution = torch.ops.kiln.fused_convolution.default
fused_convolution_out = torch.ops.kiln.fused_convolution_out.default

_library.impl(fused_convolution, _run, "CompositeExplicitAutograd")
_library.impl(fused_convolution_out, torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake(fused_convolution, _new_results, lib=_library)
torch.library.register_fake(fused_convolution_out, lambda *_: None, lib=_library)
