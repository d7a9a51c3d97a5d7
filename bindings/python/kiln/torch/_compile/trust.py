"""Which of ATen's convolutions the backend may take.

A fused layer can't go back to PyTorch at run time. So one that the Router would first time against
PyTorch's kernel stays ATen's, and enable() then offers it to Kiln as it does any other.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

import kiln
from kiln._kiln import Route
from kiln.torch._compile import inductor
from kiln.torch._compile.layouts import channels_last_strides
from kiln.torch._fused import Layer, fused_convolution

_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32", torch.float64: "f64"}
_NAMES = _TYPES | {torch.float8_e4m3fn: "e4m3"}

Layout = tuple[str, tuple[int, ...], tuple[int, ...]]  # a type's name, a shape and strides
# The inputs, the results, the options and the device's index, as in bindings/pytorch/kernels.h.
PlannedCall = tuple[tuple[Layout, ...], tuple[Layout, ...], str, int]


def layout(dtype: torch.dtype, shape: Sequence[Any], strides: Sequence[Any]) -> Layout:
    return _NAMES[dtype], tuple(map(inductor.hint, shape)), tuple(map(inductor.hint, strides))


def device_index(device: torch.device) -> int:
    return -1 if device.index is None else int(device.index)


def _packed(tensor: Tensor, channels_last: bool) -> Layout:
    shape = [inductor.hint(size) for size in tensor.shape]
    first = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return layout(tensor.dtype, shape, channels_last_strides(shape) if channels_last else first)


@functools.lru_cache(maxsize=1024)
def _doubt(call: PlannedCall, _tf32: str) -> str:
    try:
        return Route.doubt_about(call)
    except kiln.Error as error:
        return str(error).partition("\n")[0]


@functools.lru_cache(maxsize=1024)
def _estimate(call: PlannedCall, _tf32: str) -> float:
    try:
        return Route.estimate_us(call)
    except kiln.Error:
        return math.inf


def estimate_us(layer: Layer[fx.Node]) -> float:
    """The cost model's time, which is infinite if the library refuses the layer."""
    nodes, options = layer.arguments()
    results = inductor.with_fakes(fused_convolution, nodes, options)
    inputs, outputs = (
        tuple(_packed(tensor, layer.channels_last and tensor.dim() > 2) for tensor in tensors)
        for tensors in ([node.meta["val"] for node in nodes], results)
    )
    call = inputs, outputs, options, device_index(results[0].device)
    return _estimate(call, torch.backends.cudnn.conv.fp32_precision)


def plain_layer(x: fx.Node, weight: fx.Node, window: Sequence[Any]) -> Layer[fx.Node] | None:
    """`window` is ATen's six arguments from the stride on. None if one of them is symbolic."""
    *lists, groups = window
    transposed = lists.pop(3)
    if not all(isinstance(value, int) for values in (*lists, [groups]) for value in values):
        return None
    axes = x.meta["val"].dim() - 2
    stride, low, dilation, extra = (tuple(values) * (axes // len(values)) for values in lists)
    return Layer(
        x, weight, stride, low, (), dilation, groups, transposed=transposed, output_padding=extra
    )


def doubt_about(layer: Layer[fx.Node] | None, result: Tensor) -> str | None:
    """Why a layer with nothing fused into it should stay PyTorch's."""
    if layer is None:
        return "its stride, padding or dilation changes with the input"
    nodes, options = layer.arguments()
    tensors = [*(node.meta["val"] for node in nodes), result]
    if result.device.type != Route.served_device():
        return f"it runs on {result.device.type}"
    if not torch.backends.cudnn.enabled:
        return "cudnn.enabled is False"
    if any(tensor.dtype != result.dtype or tensor.dtype not in _TYPES for tensor in tensors):
        return "Kiln takes f16, bf16, f32 and f64"
    if inductor.free_unbacked_symbols(tensors):
        return "its sizes depend on the data"
    if any(inductor.hint(tensor.numel()) == 0 for tensor in tensors):
        return "a tensor is empty"
    *inputs, output = (_packed(tensor, layer.channels_last) for tensor in tensors)
    call = tuple(inputs), (output,), options, device_index(result.device)
    return _doubt(call, torch.backends.cudnn.conv.fp32_precision) or None


def refusal(node: fx.Node) -> str | None:
    """Why an aten.convolution should stay as it is."""
    x, weight, _, *window = node.args
    return doubt_about(plain_layer(x, weight, window), node.meta["val"])
