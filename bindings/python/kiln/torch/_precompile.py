"""Finds a model's convolutions without running them, and compiles them together."""

import inspect
import logging
import weakref
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils._pytree import tree_leaves

from kiln import conv
from kiln.torch import _plans, _running
from kiln.torch._dry_run import Call, dry_run

# The attribute of a module that look_ahead() may run a copy of.
ALLOWED = "_kiln_precompile"

_log = logging.getLogger("kiln.torch")
_last_call: object = None


def _start_compiling(call: Call, backward: bool) -> dict[_plans.Task, conv.Plan]:
    """Each kernel starts as soon as it is found, so a run that fails halfway is of use too."""
    run = dry_run(call, backward)
    found: SimpleQueue[_plans.Task | None] = SimpleQueue()
    plans = {}

    def find() -> None:
        try:
            with _running.recording(found.put):
                run()
        finally:
            found.put(None)

    with ThreadPoolExecutor(1) as thread:
        finding = thread.submit(find)
        for task in iter(found.get, None):
            if task not in plans:
                with torch.cuda.device(task.device):
                    plans[task], _ = _plans.plan_for(task)
                    conv.compile_async([plans[task]], **_plans.place(task.device))
        finding.result()
    return plans


def precompile(model: nn.Module, *args: Any, **kwargs: Any) -> int:  # noqa: ANN401
    """Compiles in parallel what model(*args, **kwargs) will need, and returns how many plans.

    A copy of the model runs once on tensors with no data, in the current autocast and gradient
    modes. With gradients on, the backward pass is included.
    """
    plans = _start_compiling((model, args, kwargs), backward=True)
    for task, plan in plans.items():
        with torch.cuda.device(task.device):
            conv.preload([plan], **_plans.place(task.device))
    return len(plans)


def _outermost_call() -> Call | None:
    """From the stack. A hook would tell us too, but make_graphed_callables refuses hooks."""
    call, frame = None, inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code is nn.Module._call_impl.__code__:
            names = frame.f_locals
            if ALLOWED in vars(names["self"]):
                call = names["self"], names["args"], names["kwargs"]
    return call


def _copy_would_reach_original(model: nn.Module) -> bool:
    """A copy shares the original's closures, and its cache of parametrized weights."""
    return bool(parametrize._cache_enabled) or any(
        inspect.isroutine(value) and getattr(value, "__closure__", None)
        for module in model.modules()
        for value in vars(module).values()
    )


def look_ahead() -> None:
    """If the layer that has just run had to compile, starts on the rest of its model.

    With a warm cache nothing compiles, so nothing is spent on finding shapes.
    """
    global _last_call
    if torch.compiler.is_compiling() or not _plans.had_to_compile():
        return
    # Tuning compiles in parallel by itself, and other compiles would disturb its timing.
    if _plans.is_tuning() or _plans.is_capturing() or not (call := _outermost_call()):
        return
    model = call[0]
    try:
        shapes = [leaf.shape for leaf in tree_leaves(call[1:]) if isinstance(leaf, Tensor)]
        modes = model.training, torch.is_grad_enabled(), torch.is_autocast_enabled()
        previous, _last_call = _last_call, (weakref.ref(model), shapes, modes)
        if previous != _last_call and not _copy_would_reach_original(model):
            _start_compiling(call, backward=model.training)
    except Exception:
        _log.info("%s will compile layer by layer", type(model).__name__, exc_info=True)
