"""Runs and times a workload with PyTorch and cuDNN, by the same method as `kiln bench`."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

Call = Callable[[], object]
Json = dict[str, Any]

ROTATE_BYTES = 128 << 20  # more than the L2 holds
DTYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "tf32": torch.float32,
    "f32": torch.float32,
    "f64": torch.float64,
}
# Eager PyTorch is no rival for these: race.py compares whole models with torch.compile.
FUSIONS = {
    "prologue",
    "channel_norm",
    "statistics",
    "padding_mode",
    "upsample",
    "residual_after_activation",
}


def configure(*, benchmark: bool, limit: int = 0, deterministic: bool = False) -> str:
    """Sets cuDNN's modes, and names what is being compared with."""
    torch.backends.cudnn.benchmark = benchmark
    torch.backends.cudnn.benchmark_limit = limit
    torch.backends.cudnn.deterministic = deterministic
    version = torch.backends.cudnn.version()
    return f"PyTorch {torch.__version__} with cuDNN {version // 10000}.{version // 100 % 100}"


def set_count(bytes_per_call: int) -> int:
    return min(max(math.ceil(ROTATE_BYTES / bytes_per_call), 2), 24)


def time_calls(calls: Sequence[Call], warmups: int = 2, runs: int = 7, least: int = 12) -> float:
    """Median microseconds for each call, when a graph of at most `least` of them is replayed."""
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for call in calls:
            call()
        stream.synchronize()
        rounds = max(1, least // len(calls))
        # Holding each call's result makes the allocator give each its own memory.
        results: list[object] = [None] * len(calls)
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        try:
            for position in range(rounds * len(calls)):
                results[position % len(calls)] = calls[position % len(calls)]()
        finally:
            graph.capture_end()
        milliseconds = []
        for _ in range(warmups + runs):
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graph.replay()
            stop.record()
            stop.synchronize()
            milliseconds.append(start.elapsed_time(stop))
    return float(statistics.median(milliseconds[warmups:])) * 1e3 / (rounds * len(calls))


def output_shape(x: Sequence[int], layer: Json) -> list[int]:
    keys = ("pad_low", "pad_high", "dilation", "stride")
    axes = zip(x[2:], layer["weight"][2:], *(layer[key] for key in keys), strict=True)
    sizes = [(i + low + high - (t - 1) * d - 1) // s + 1 for i, t, low, high, d, s in axes]
    return [x[0], layer["weight"][0], *sizes]


class Layer:
    """One convolution with its own random operands, in the fewest calls that PyTorch allows."""

    def __init__(self, workload: Json, layer: Json, x: Sequence[int], device: str) -> None:
        self.workload, self.layer, self.device = workload, layer, device
        self.y_shape = output_shape(x, layer)
        self.w = self.random(layer["weight"])
        result = x if workload["pass"] == "dgrad" else self.y_shape
        self.channels = [result[1]] + [1] * (len(x) - 2)
        self.bias = self.random(result[1:2]) if layer["bias"] else None
        self.scale = self.random(result[1:2]).view(self.channels) if layer["scale"] else None
        self.z = self.random(result) if layer["residual"] else None
        # PyTorch pads both sides alike, so uneven padding costs it a copy.
        uneven = layer["pad_low"] != layer["pad_high"]
        sides = list(zip(layer["pad_low"], layer["pad_high"], strict=True))
        self.copy_pad = [side for pair in reversed(sides) for side in pair] if uneven else None
        self.zeros = [0] * len(sides)
        self.window = layer["stride"], self.zeros if uneven else layer["pad_low"], layer["dilation"]

    def random(self, shape: Sequence[int]) -> torch.Tensor:
        options = {"dtype": DTYPES[self.workload["dtype"]], "device": self.device}
        if self.workload["channels_last"] and len(shape) > 2:
            return torch.randn(shape[0], *shape[2:], shape[1], **options).movedim(-1, 1)
        return torch.randn(*shape, **options)

    def padded(self, x: torch.Tensor) -> torch.Tensor:
        return F.pad(x, self.copy_pad) if self.copy_pad else x

    def finish(self, y: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if self.scale is not None:
            y.mul_(self.scale)
        if bias is not None:
            y.add_(bias.view(self.channels))
        if self.z is not None:
            y.add_(self.z)
        name = self.layer["activation"]
        return y if name == "identity" else getattr(F, name.replace("clipped_relu", "relu6"))(y)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x, groups = self.padded(x), self.layer["groups"]
        fusable = x.is_cuda and x.dim() > 3 and self.scale is None and x.dtype != torch.float64
        if fusable and self.layer["activation"] == "relu":
            if self.z is None:
                return torch.cudnn_convolution_relu(x, self.w, self.bias, *self.window, groups)
            operands = x, self.w, self.z, 1, self.bias
            return torch.cudnn_convolution_add_relu(*operands, *self.window, groups)
        y = torch.convolution(x, self.w, None, *self.window, False, self.zeros, groups)
        return self.finish(y, self.bias)

    def backward(self, x: torch.Tensor, dy: torch.Tensor) -> torch.Tensor:
        kind = self.workload["pass"]
        if kind == "bgrad":
            return dy.sum([0, *range(2, dy.dim())])
        wanted = [kind == "dgrad", kind == "wgrad", False]
        rest = *self.window, False, self.zeros, self.layer["groups"], wanted
        dx, dw, _ = torch.ops.aten.convolution_backward(dy, self.padded(x), self.w, None, *rest)
        if kind == "wgrad":
            return dw
        if self.copy_pad:
            dx = F.pad(dx, [-side for side in self.copy_pad])
        return self.finish(dx, self.bias)


def make_call(workload: Json, device: str = "cuda") -> Call:
    """The workload on tensors of its own."""
    if parts := FUSIONS & set(workload).union(*workload["layers"]):
        raise NotImplementedError(f"no peer is timed for a row with {', '.join(sorted(parts))}")
    first = Layer(workload, workload["layers"][0], workload["input"], device)
    x = first.random(workload["input"])
    if workload["pass"] != "fwd":
        dy = first.random(first.y_shape)
        return lambda: first.backward(x, dy)
    if len(workload["layers"]) == 1:
        return lambda: first.forward(x)
    second = Layer(workload, workload["layers"][1], first.y_shape, device)
    return lambda: second.forward(first.forward(x))


def time_workload(workload: Json, warmups: int = 2, runs: int = 7) -> float:
    if workload["dtype"] not in DTYPES:
        raise NotImplementedError("PyTorch has no 8-bit convolution; quantized.py times cuDNN's")
    torch.backends.cudnn.allow_tf32 = workload["dtype"] == "tf32"
    shape, elements = workload["input"], math.prod(workload["input"])
    for layer in workload["layers"]:
        shape = output_shape(shape, layer)
        elements += math.prod(layer["weight"])
    size = (elements + math.prod(shape)) * DTYPES[workload["dtype"]].itemsize
    try:
        return time_calls([make_call(workload) for _ in range(set_count(size))], warmups, runs)
    finally:
        torch.cuda.empty_cache()


def time_changing_shapes(sizes: Sequence[Sequence[int]]) -> float:
    """The summed microseconds of bench_conv_shapes's layer at each height and width."""
    options = {"dtype": torch.float16, "device": "cuda"}
    sets = [
        (torch.randn(8 * 256 * 256 * 128, **options), torch.randn(128, 3, 3, 128, **options))
        for _ in range(2)
    ]

    def call(memory: torch.Tensor, w: torch.Tensor, height: int, width: int) -> Call:
        x = memory[: 8 * height * width * 128].view(8, height, width, 128).movedim(-1, 1)
        return lambda: F.conv2d(x, w.movedim(-1, 1), padding=1)

    total = 0.0
    for height, width in sizes:
        total += time_calls([call(*tensors, height, width) for tensors in sets], 1, 3, 4)
        torch.cuda.empty_cache()  # each graph has a pool of its own, which only this frees
    return total


def overlap_save(x: torch.Tensor, w: torch.Tensor, block: int, outputs: int) -> torch.Tensor:
    """y[i] = sum of x[i + t] * w[t]. `x` must be long enough to fill the last block."""
    step = block - len(w) + 1
    spectra = torch.fft.rfft(x.unfold(0, block, step)[: math.ceil(outputs / step)])
    spectra.mul_(torch.fft.rfft(w, block).conj())
    return torch.fft.irfft(spectra, block)[:, :step].reshape(-1)[:outputs]


def time_overlap_save(outputs: int, taps: int) -> tuple[float, int]:
    """The microseconds of the best of four block sizes, and that size."""
    least = max(512, 2 << (taps - 1).bit_length())
    sets = [
        (torch.randn(outputs + 8 * least, device="cuda"), torch.randn(taps, device="cuda"))
        for _ in range(set_count(8 * (outputs + taps)))
    ]
    times = {}
    for block in (least << shift for shift in range(4)):
        times[block] = time_calls([partial(overlap_save, x, w, block, outputs) for x, w in sets])
        torch.cuda.empty_cache()
    best = min(times, key=times.__getitem__)
    return times[best], best
