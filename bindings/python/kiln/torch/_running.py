"""Runs passes on real tensors, and keeps what it needs to repeat each call that it has seen.

A training step is often bound by the host, so a repeated call does as little as it can.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

import torch
from torch import Tensor

from kiln._kiln import Launcher, can_read, read_tensors
from kiln.torch import _plans
from kiln.torch._plans import (
    BIAS_GRAD,
    FORWARD,
    INPUT_GRAD,
    WEIGHT_GRAD,
    Operands,
    Step,
    Task,
    switches,
)

MAX_ENTRIES = 4096

# A pass takes its tensors in this order, with None for those that it lacks.
Tensors = tuple[Tensor | None, ...]
NAMES = {
    FORWARD: ("x", "w", "bias", "residual", "scale", "w1", "bias1"),
    INPUT_GRAD: ("y", "w", "bias", "residual"),
    WEIGHT_GRAD: ("x", "y", "bias", "residual"),
    BIAS_GRAD: ("y",),
}


def _named(step: Step, tensors: Tensors) -> Operands:
    pairs = zip(NAMES[step.output], tensors, strict=False)
    return {name: tensor for name, tensor in pairs if tensor is not None}


def _read_in_python(tensors: Tensors) -> tuple[Hashable, list[int]]:
    """read_tensors(), for a PyTorch from before DLPack's exchange table."""
    parts: list[Hashable] = []
    addresses = []
    for t in tensors:
        if t is None:
            parts.append(None)
        else:
            parts += t.shape, t.stride(), t.dtype, t.get_device(), t.is_neg()
            addresses.append(t.data_ptr())
    return tuple(parts), addresses


_read = read_tensors if can_read(torch.empty(0)) else _read_in_python


def _allocator(sample: Tensor) -> Callable[[], Tensor]:
    layout = tuple(sample.shape), sample.stride()
    # What Inductor's generated code calls: the caching allocator, without the dispatcher.
    direct = getattr(torch._C._dynamo.guards, f"_empty_strided_{sample.device.type}", None)
    if direct is not None:
        return partial(direct, *layout, sample.dtype)
    return partial(torch.empty_strided, *layout, dtype=sample.dtype, device=sample.device)


class _Entry:
    """A pass on tensors of given layouts."""

    __slots__ = "launch", "layout", "new_output", "new_workspace", "plan"

    def __init__(self, step: Step, operands: Operands, device: int) -> None:
        output, self.layout = _plans.new_output(step, operands)
        copies = _plans.relaid(operands, self.layout)
        operands = {**operands, **copies, step.output: output}
        _plans.note_new_plan(device)
        self.plan, resized = _plans.plan_for(Task(*_plans.make_problem(step, operands), device))
        size = self.plan.workspace_size(**operands) if resized else self.plan.workspace_size()
        self.new_output = _allocator(output)
        self.new_workspace = _allocator(output.new_empty(size, dtype=torch.uint8)) if size else None
        # Addresses say nothing of sizes that aren't the plan's own.
        self.launch = None if copies or resized else Launcher(self.plan, list(operands)).launch


_entries: dict[Hashable, _Entry] = {}


def run(step: Step, tensors: Tensors) -> Tensor:
    """Allocates the output, and queues the pass on the current stream."""
    like: Tensor = tensors[0]
    device = _plans.current_device() if like.is_cuda else _plans.device_of(_named(step, tensors))
    layouts, addresses = _read(tensors)
    if 0 in addresses and any(t is not None and t._is_zerotensor() for t in tensors):
        # Autograd's symbolic zeros have no memory until they are cloned.
        return run(step, tuple(None if t is None else t.clone() for t in tensors))

    entry = _entries.get(key := (step, layouts, device, switches(like.dtype)))
    if entry is None:
        operands = _named(step, tensors)
        if (wanted := _plans.device_of(operands)) != device:
            with torch.cuda.device(wanted):
                return run(step, tensors)
        if len(_entries) >= MAX_ENTRIES:
            _entries.clear()
            _plans.forget_layers()
        entry = _Entry(step, operands, device)
        # A plan made during a capture couldn't be tuned, so it serves this call only.
        if not _plans.is_capturing():
            _entries[key] = entry

    output, stream = entry.new_output(), _plans.current_stream(device)
    workspace = entry.new_workspace and entry.new_workspace()
    if entry.launch:
        addresses.append(output.data_ptr())
        entry.launch(addresses, 0 if workspace is None else workspace.data_ptr(), stream)
    else:
        operands = _named(step, tensors)
        operands |= _plans.relaid(operands, entry.layout) | {step.output: output}
        entry.plan.execute(stream=stream, workspace=workspace, **operands)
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


def is_recording() -> bool:
    return _record.get() is not None


def pretend(step: Step, tensors: Tensors) -> Tensor:
    """What run() would return, for tensors with no data."""
    operands = _named(step, tensors)
    output, layout = _plans.new_output(step, operands)
    if record := _record.get():
        every = {**operands, **_plans.relaid(operands, layout), step.output: output}
        record(Task(*_plans.make_problem(step, every), _plans.device_of(operands)))
    return output
