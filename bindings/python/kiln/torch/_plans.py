"""Runs passes on real tensors: keeps a plan for each call that it has seen, and allocates."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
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
MAX_ENTRIES = 4096
TYPES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32", torch.float64: "f64"}

Operands = dict[str, Tensor]  # by the names that Plan.execute takes


class Step(NamedTuple):
    """What to compute, apart from the tensors."""

    output: str  # the operand that is written: "y", "x" or "w"
    window: Window
    shape: Ints | None = None  # a gradient's
    activation: str = "identity"


class Task(NamedTuple):
    """What a plan is made from."""

    problem: conv.Problem
    options: conv.Options
    device: int


def describe_output(step: Step, operands: Operands) -> tuple[Ints, torch.memory_format]:
    """The shape and memory format that PyTorch would give."""
    first, second = (operands[name] for name in "xwy" if name != step.output)
    shape = step.shape or output_shape(first.shape, second.shape, step.window)
    if "w1" in operands:
        shape = output_shape(shape, operands["w1"].shape, pointwise(len(shape) - 2))
    layout = suggest_memory_format(first)
    if layout == torch.contiguous_format:
        layout = suggest_memory_format(second)
    return shape, torch.contiguous_format if first.dtype == torch.float64 else layout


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


def _allows_tf32() -> bool:
    # Reading the older switch is an error once the newer one has been set.
    if hasattr(torch.backends.cudnn, "conv"):
        return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")
    return bool(torch.backends.cudnn.allow_tf32)


def _switches(dtype: torch.dtype) -> tuple[bool, bool, bool]:
    """Whether TF32 is allowed, the bits must repeat, and candidates are to be timed."""
    same = torch._C._get_cudnn_deterministic() or torch._C._get_deterministic_algorithms()
    return dtype is torch.float32 and _allows_tf32(), same, torch._C._get_cudnn_benchmark()


def is_tuning() -> bool:
    _, deterministic, benchmark = _switches(torch.float16)
    return benchmark and not deterministic


def make_problem(step: Step, operands: Operands) -> tuple[conv.Problem, conv.Options]:
    """`operands` includes the output."""
    tf32, deterministic, _ = _switches(operands["x"].dtype)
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
    return problem, conv.Options(deterministic=deterministic, tune=is_tuning() or None)


def relaid(operands: Operands, layout: torch.memory_format) -> Operands:
    """Copies of the operands that a plan can't read, or would read far more slowly."""
    copies = {}
    for name, tensor in operands.items():
        if tensor.is_neg() or (tensor.dim() == 1 and not tensor.is_contiguous()):
            copies[name] = tensor.resolve_neg().contiguous()
        elif name in ("x", "y") and layout != torch.contiguous_format and tensor.stride(1) != 1:
            copies[name] = tensor.contiguous(memory_format=layout)
    return copies


@dataclass(frozen=True, slots=True)
class _Entry:
    plan: conv.Plan
    allocate: Callable[[], Tensor]  # an output
    layout: torch.memory_format
    copies: bool
    resized: bool  # the plan is for other sizes, so it must read these from the tensors
    workspace: int


@dataclass
class _Layer:
    """The calls that differ only in the sizes of their activations."""

    sizes: set[Hashable]
    general: conv.Plan | None = None


_entries: dict[Hashable, _Entry] = {}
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
    return _layers.setdefault((key, options, device), _Layer(set()))


def place(device: int) -> dict[str, Any]:
    return {"manager": kiln.default_manager(device), "stream": current_stream(device)}


def compiles(device: int) -> int:
    return kiln.default_manager(device).statistics().compiles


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
    layer, sizes = _layer_of(*task), problem.x and problem.x.shape
    if sizes in layer.sizes or len(layer.sizes) < SIZES_BEFORE_RUNTIME_SHAPES:
        plan = make_plan(*task)
        layer.sizes.add(sizes)
        return plan, False
    general = replace(options, runtime_shapes=True)
    layer.general = layer.general or make_plan(problem, general, device)
    return layer.general, True


def _allocator(sample: Tensor) -> Callable[[], Tensor]:
    layout = tuple(sample.shape), sample.stride()
    # What Inductor's generated code calls: the caching allocator, without the dispatcher.
    direct = getattr(torch._C._dynamo.guards, f"_empty_strided_{sample.device.type}", None)
    if direct is not None:
        return partial(direct, *layout, sample.dtype)
    return partial(torch.empty_strided, *layout, dtype=sample.dtype, device=sample.device)


def _make_entry(step: Step, operands: Operands, like: Tensor, device: int) -> _Entry:
    shape, layout = describe_output(step, operands)
    output = torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)
    copies = relaid(operands, layout)
    operands = {**operands, **copies, step.output: output}
    _news[:] = [(device, compiles(device))]
    plan, resized = plan_for(Task(*make_problem(step, operands), device))
    workspace = plan.workspace_size(**operands) if resized else plan.workspace_size()
    return _Entry(plan, _allocator(output), layout, bool(copies), resized, workspace)


def current_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


def current_device() -> int:
    return torch._C._cuda_getDevice()


def is_capturing() -> bool:
    return bool(torch.cuda.is_current_stream_capturing())


def device_of(operands: Operands) -> int:
    devices = {tensor.device for tensor in operands.values()}
    device = devices.pop()
    if devices or device.type != "cuda":
        where = ", ".join(f"{name} on {tensor.device}" for name, tensor in operands.items())
        raise kiln.InvalidArgument(f"the tensors must be on one CUDA device, but there is {where}")
    return int(device.index)


def run(step: Step, operands: Operands) -> Tensor:
    """Allocates the output, and queues the pass on the current stream."""
    like = operands["y" if step.output == "x" else "x"]
    device = current_device() if like.is_cuda else device_of(operands)
    parts = [step, device, _switches(like.dtype)]
    given: dict[str, Any] = {}
    for name, t in operands.items():
        parts += name, t.shape, t.stride(), t.dtype, t.get_device(), t.is_neg()
        given[name] = t.data_ptr()
    if 0 in given.values() and any(t._is_zerotensor() for t in operands.values()):
        # Autograd's symbolic zeros have no memory until they are cloned.
        return run(step, {name: t.clone() for name, t in operands.items()})
    key = tuple(parts)
    entry = _entries.get(key)
    if entry is None:
        if (wanted := device_of(operands)) != device:
            with torch.cuda.device(wanted):
                return run(step, operands)
        if len(_entries) >= MAX_ENTRIES:
            _entries.clear()
            _layers.clear()
        entry = _make_entry(step, operands, like, device)
        # A plan made during a capture couldn't be tuned, so it serves this call only.
        if not is_capturing():
            _entries[key] = entry
    output = entry.allocate()
    given[step.output] = output.data_ptr()
    if entry.resized:
        given = {**operands, step.output: output}
    if entry.copies:
        given |= relaid(operands, entry.layout)
    if entry.workspace:
        given["workspace"] = like.new_empty(entry.workspace, dtype=torch.uint8)
    entry.plan.execute(stream=current_stream(device), **given)
    return output


_record: ContextVar[Callable[[Task], None] | None] = ContextVar("record", default=None)


@contextmanager
def recording(record: Callable[[Task], None]) -> Iterator[None]:
    """Reports each pass that goes through pretend()."""
    token = _record.set(record)
    try:
        yield
    finally:
        _record.reset(token)


def pretend(step: Step, operands: Operands) -> Tensor:
    """What run() would return, for tensors with no data."""
    like = operands["y" if step.output == "x" else "x"]
    shape, layout = describe_output(step, operands)
    output = torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)
    if record := _record.get():
        every = {**operands, **relaid(operands, layout), step.output: output}
        record(Task(*make_problem(step, every), device_of(operands)))
    return output
