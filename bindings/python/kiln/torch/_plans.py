"""Turns a pass and its tensors into a problem, and finds the plan for it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

import kiln
from kiln import conv
from kiln.torch._window import Ints, Window, output_shape

SIZES_BEFORE_RUNTIME_SHAPES = 3
TYPES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32", torch.float64: "f64"}

Operands = dict[str, Tensor]  # by the names that Plan.execute takes

# A pass goes by the operand that it writes.
FORWARD, INPUT_GRAD, WEIGHT_GRAD, BIAS_GRAD = "y", "x", "w", "bias"


class Step(NamedTuple):
    """What to compute, apart from the tensors."""

    output: str
    window: Window
    shape: Ints | None = None  # a gradient's
    activation: str = "identity"
    dtype: torch.dtype | None = None  # a parameter's gradient may be f32 beside 16-bit inputs


class Task(NamedTuple):
    """What a plan is made from."""

    problem: conv.Problem
    options: conv.Options
    device: int


def new_output(step: Step, operands: Operands) -> tuple[Tensor, torch.memory_format]:
    """With the shape and memory format that PyTorch would give."""
    if step.output == BIAS_GRAD:
        dy = operands["y"]
        return dy.new_empty(dy.shape[1], dtype=step.dtype), torch.contiguous_format
    first, second = (operands[name] for name in "xwy" if name != step.output)
    shape = step.shape or output_shape(first.shape, second.shape, step.window)
    if "w1" in operands:
        shape = output_shape(shape, operands["w1"].shape, pointwise(len(shape) - 2))
    layout = suggest_memory_format(first)
    if layout == torch.contiguous_format:
        layout = suggest_memory_format(second)
    if first.dtype == torch.float64:
        layout = torch.contiguous_format
    like = operands["y" if step.output == INPUT_GRAD else "x"]
    dtype = step.dtype or like.dtype
    return torch.empty(shape, dtype=dtype, device=like.device, memory_format=layout), layout


def pointwise(axes: int) -> Window:
    return Window((1,) * axes, (0,) * axes, (0,) * axes, (1,) * axes, 1)


def _tensor(tensor: Tensor) -> conv.Tensor:
    if tensor.dtype not in TYPES:
        raise kiln.InvalidArgument(f"Kiln has no convolution of {tensor.dtype}")
    return conv.Tensor(TYPES[tensor.dtype], tuple(tensor.shape), tensor.stride())


def _epilogue(
    step: Step, operands: Operands, names: tuple[str, ...], channels: int
) -> conv.Epilogue:
    bias, scale, residual = (operands.get(name) for name in names)
    vectors = [vector for vector in (bias, scale) if vector is not None]
    for vector in vectors:
        if vector.shape != (channels,) or vector.dtype != vectors[0].dtype:
            raise kiln.InvalidArgument(
                f"a bias or scale must be {vectors[0].dtype} of shape ({channels},), "
                f"but one is {vector.dtype} of shape {tuple(vector.shape)}"
            )
    return conv.Epilogue(
        bias=bias is not None,
        scale=scale is not None,
        vector_type=_tensor(vectors[0]).type if vectors else None,
        residual=None if residual is None else _tensor(residual),
        activation=step.activation,
    )


# Reading the older switch is an error once the newer one has been set.
if hasattr(torch.backends.cudnn, "conv"):
    _tf32_switch = partial(torch._C._get_fp32_precision_getter, "cuda", "conv")
else:
    _tf32_switch = torch._C._get_cudnn_allow_tf32


def switches(dtype: torch.dtype) -> tuple[bool, bool, bool]:
    """Whether TF32 is allowed, the bits must repeat, and candidates are to be timed."""
    tf32 = dtype is torch.float32 and _tf32_switch() in ("tf32", True)
    same = torch._C._get_cudnn_deterministic() or torch._C._get_deterministic_algorithms()
    return tf32, same, torch._C._get_cudnn_benchmark()


def is_tuning() -> bool:
    _, deterministic, benchmark = switches(torch.float16)
    return benchmark and not deterministic


def make_problem(step: Step, operands: Operands) -> tuple[conv.Problem, conv.Options]:
    """`operands` includes the output."""
    tf32, deterministic, _ = switches(operands["y"].dtype)
    options = conv.Options(deterministic=deterministic, tune=is_tuning() or None)
    if step.output == BIAS_GRAD:
        sums = conv.Epilogue(vector_type=_tensor(operands["bias"]).type)
        return conv.Problem(y=_tensor(operands["y"]), epilogue=sums, pass_="bgrad"), options
    x, w, y = (_tensor(operands[name]) for name in "xwy")
    second = None
    if "w1" in operands:
        epilogue = _epilogue(step, operands, ("bias1", "scale1", "residual1"), y.shape[1])
        second = conv.Second(_tensor(operands["w1"]), y, epilogue=epilogue)
        y = conv.Tensor(y.type, output_shape(x.shape, w.shape, step.window))
    channels = (x if step.output == "x" else y).shape[1]
    problem = conv.Problem(
        x,
        w,
        y,
        conv.Window(*step.window),
        _epilogue(step, operands, ("bias", "scale", "residual"), channels),
        "fwd" if step.output == "y" else "dgrad" if step.output == "x" else "wgrad",
        tf32,
        second,
    )
    return problem, options


def relaid(operands: Operands, layout: torch.memory_format) -> Operands:
    """Copies of the operands that a plan can't read, or would read far more slowly."""
    copies = {}
    for name, tensor in operands.items():
        if tensor.is_neg() or (tensor.dim() == 1 and not tensor.is_contiguous()):
            copies[name] = tensor.resolve_neg().contiguous()
        elif name in ("x", "y") and layout != torch.contiguous_format and tensor.stride(1) != 1:
            copies[name] = tensor.contiguous(memory_format=layout)
    return copies


@dataclass
class _Layer:
    """The calls that differ only in the sizes of their activations."""

    sizes: set[Hashable]
    general: conv.Plan | None = None


_layers: dict[Hashable, _Layer] = {}
# After a call that needed a new plan: its device, and how many compiles there had been before.
_news: list[tuple[int, int]] = []


def _layer_of(problem: conv.Problem, options: conv.Options, device: int) -> _Layer:
    def outline(tensor: conv.Tensor | None) -> conv.Tensor | None:
        innermost = tensor and tensor.strides and tensor.strides[1] == 1
        return tensor and conv.Tensor(tensor.type, (), (1,) if innermost else ())

    second = problem.second
    key = replace(
        problem,
        x=outline(problem.x),
        y=outline(problem.y),
        epilogue=replace(problem.epilogue, residual=outline(problem.epilogue.residual)),
        second=second and replace(second, y=second.w),
    )
    channels = problem.y and problem.y.shape[1]  # a bias gradient has no filter to tell them
    return _layers.setdefault((key, channels, options, device), _Layer(set()))


def forget_layers() -> None:
    _layers.clear()


def place(device: int) -> dict[str, Any]:
    return {"manager": kiln.default_manager(device), "stream": current_stream(device)}


def compiles(device: int) -> int:
    return kiln.default_manager(device).statistics().compiles


def note_new_plan(device: int) -> None:
    _news[:] = [(device, compiles(device))]


def had_to_compile() -> bool:
    """Whether the latest new plan did. Each one is reported once."""
    if not _news:
        return False
    news = _news.copy()
    _news.clear()
    return any(compiles(device) > before for device, before in news)


def make_plan(problem: conv.Problem, options: conv.Options, device: int) -> conv.Plan:
    try:
        return conv.Plan(problem, options, **place(device))
    except kiln.Error as error:
        if error.code != "out of memory":
            raise
    # Timing needs memory of its own, which PyTorch's allocator may be sitting on.
    torch.cuda.empty_cache()
    return conv.Plan(problem, options, **place(device))


def plan_for(task: Task) -> tuple[conv.Plan, bool]:
    """The plan, and whether it is its layer's general one, which was made for other sizes."""
    problem, options, device = task
    layer, sizes = _layer_of(*task), (problem.x and problem.x.shape, problem.y and problem.y.shape)
    if sizes in layer.sizes or len(layer.sizes) < SIZES_BEFORE_RUNTIME_SHAPES:
        plan = make_plan(*task)
        layer.sizes.add(sizes)
        return plan, False
    general = replace(options, runtime_shapes=True)
    layer.general = layer.general or make_plan(problem, general, device)
    return layer.general, True


def _no_cuda(*_: int) -> int:
    raise kiln.InvalidArgument("this PyTorch is built without CUDA")


current_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", _no_cuda)
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", _no_cuda)


def is_capturing() -> bool:
    return bool(torch.cuda.is_current_stream_capturing())


def device_of(operands: Operands) -> int:
    devices = {tensor.device for tensor in operands.values()}
    device = devices.pop()
    if devices or device.type != "cuda":
        where = ", ".join(f"{name} on {tensor.device}" for name, tensor in operands.items())
        raise kiln.InvalidArgument(f"the tensors must be on one CUDA device, but there is {where}")
    return int(device.index)
