"""Plans that compute their problem on the CPU, from nothing but its fields and the addresses."""

import contextlib
import ctypes
from dataclasses import replace

import torch
import torch.nn.functional as F

from kiln import conv
from kiln.torch import _functional, _modules, _plans, _running

DTYPES = {name: dtype for dtype, name in _plans.TYPES.items()}


def view(operand, tensor):
    dtype = DTYPES[tensor.type]
    if isinstance(operand, torch.Tensor):
        return operand.detach()
    if 0 in tensor.shape:
        return torch.empty(tensor.shape, dtype=dtype)
    count = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.strides, strict=True))
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(operand)
    return torch.frombuffer(memory, dtype=dtype).as_strided(tensor.shape, tensor.strides)


def convolve(pass_, x, w, y, window):
    x, w, axes = x.double(), w.double(), x.dim() - 2
    low, high = (
        [pad] * axes if isinstance(pad, int) else pad
        for pad in (window.pad_low, window.pad_high or window.pad_low)
    )
    pads = [pad for pair in reversed(list(zip(low, high, strict=True))) for pad in pair]
    options = {"stride": window.stride, "dilation": window.dilation, "groups": window.groups}
    padded = F.pad(x, pads)
    if pass_ == "fwd":
        return getattr(F, f"conv{axes}d")(padded, w, **options)
    if pass_ == "wgrad":
        return getattr(torch.nn.grad, f"conv{axes}d_weight")(padded, w.shape, y.double(), **options)
    whole = getattr(torch.nn.grad, f"conv{axes}d_input")(padded.shape, w, y.double(), **options)
    return F.pad(whole, [-pad for pad in pads])


def finish(total, epilogue, operands, suffix=""):
    def vector(name):
        tensor = conv.Tensor(epilogue.vector_type, total.shape[1:2], (1,))
        return view(operands[name + suffix], tensor).view(-1, *[1] * (total.dim() - 2))

    total = total * (vector("scale") if epilogue.scale else 1)
    total = total + (vector("bias") if epilogue.bias else 0)
    total = total + (view(operands["residual"], epilogue.residual) if epilogue.residual else 0)
    return _functional._ACTIVATIONS[epilogue.activation](total)


class Plan:
    def __init__(self, problem, options, _device):
        self.problem, self.options = problem, options
        self.name = conv.Plan(problem, replace(options, device="h100", tune=False)).name

    def workspace_size(self, **_):
        return 0

    def execute(self, **operands):
        problem, second = self.problem, self.problem.second
        y = view(operands["y"], second.y if second else problem.y)
        if problem.pass_ == "bgrad":
            sums = conv.Tensor(problem.epilogue.vector_type, y.shape[1:2], (1,))
            view(operands["bias"], sums).copy_(y.double().sum([0, *range(2, y.dim())]))
            return
        x, w = view(operands["x"], problem.x), view(operands["w"], problem.w)
        total = convolve(problem.pass_, x, w, y, problem.window)
        total = finish(total, problem.epilogue, operands)
        if second:
            total = convolve(
                "fwd", total.to(y.dtype), view(operands["w1"], second.w), y, second.window
            )
            total = finish(total, second.epilogue, operands, "1")
        {"fwd": y, "dgrad": x, "wgrad": w}[problem.pass_].copy_(total)


class Launcher:
    def __init__(self, plan, names):
        self.plan, self.names = plan, names

    def launch(self, addresses, _workspace, _stream):
        self.plan.execute(**dict(zip(self.names, addresses, strict=True)))


def install(monkeypatch):
    for name in ("device_of", "current_device", "current_stream", "is_capturing"):
        monkeypatch.setattr(_plans, name, lambda *_: 0)
    monkeypatch.setattr(_plans, "make_plan", Plan)
    monkeypatch.setattr(_running, "Launcher", Launcher)
    monkeypatch.setattr(_modules, "_runs_on_kiln", lambda x: x.is_floating_point())
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    for name in ("compile_async", "preload"):
        monkeypatch.setattr(conv, name, lambda *_, **__: None)
