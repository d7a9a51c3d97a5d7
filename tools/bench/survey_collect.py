"""Finds the convolutions that models run, on meta tensors."""

from __future__ import annotations

import importlib.util
import math
import multiprocessing
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from survey_models import LIBRARIES, Model
from survey_table import Layer
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

Function = Callable[..., object]
Named = dict[str, object] | None

# A model's usual batch is this, halved until no layer's input or output is larger than that.
LARGEST_BATCH, LARGEST_ACTIVATION = 64, 1 << 26


def signature(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    return tuple(map(signature, value)) if isinstance(value, list | tuple) else (type(value), value)


class RealScalars(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Some models keep sizes in tensors, which need their values."""

    def __torch_function__(
        self, function: Function, types: object, args: Sequence[Any] = (), kwargs: Named = None
    ) -> object:
        is_scalar = function is torch.tensor and isinstance(args[0], int | float)
        return function(*args, **(kwargs or {}) | ({"device": "cpu"} if is_scalar else {}))


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    """Notes each convolution. Meta kernels are slow, so their results are remembered."""

    def __init__(self) -> None:
        super().__init__()
        self.layers: list[Layer] = []
        self.largest = 1
        self.known: dict[object, Any] = {}

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Sequence[Any] = (), kwargs: Named = None
    ) -> object:
        kwargs = kwargs or {}
        if not (args and getattr(args[0], "is_meta", False)) or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if op.__name__.partition(".")[0].endswith("_"):
            return args[0]
        key = op, signature(args), signature(tuple(kwargs.items()))
        if key not in self.known:
            self.known[key] = op(*args, **kwargs)
        if op is torch.ops.aten.convolution.default:
            self.note(self.known[key], args)
        return torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, self.known[key])

    def note(self, y: torch.Tensor, arguments: Sequence[Any]) -> None:
        x, w, _, stride, pad, dilation, transposed, _, groups = arguments
        if transposed:  # it is the data gradient of the opposite layer
            x, y = y, x
        n, c, *sizes = x.shape
        self.layers.append(
            Layer.of([n, c, y.shape[1], groups], [sizes, w.shape[2:], stride, pad, dilation])
        )
        self.largest = max(self.largest, x.numel(), y.numel())


def layers_of(model: Model) -> tuple[list[Layer], int]:
    """The layers, and the usual batch. A step that needs values ends a model early."""
    with Recorder() as recorder, torch.device("meta"), RealScalars(), torch.no_grad():
        try:
            model.run()
        except Exception as error:
            reason = str(error).partition("\n")[0][:100]
            print(f"{model.name} stops after {len(recorder.layers)}: {reason}", file=sys.stderr)
    room = max(LARGEST_ACTIVATION // recorder.largest, 2)
    return recorder.layers, min(LARGEST_BATCH, 1 << int(math.log2(room)))


_models: list[Model] = []  # workers inherit these, which can't be pickled


def _layers_at(index: int) -> tuple[list[Layer], int]:
    return layers_of(_models[index])


def collect(library: str, jobs: int) -> Iterator[tuple[str, list[Layer], int]]:
    """Each model's name, layers and usual batch."""
    if importlib.util.find_spec(library) is None:
        sys.exit(f"{library} isn't installed; name the others with --library")
    os.environ["HF_HUB_OFFLINE"] = "1"
    warnings.simplefilter("ignore")
    _models[:] = LIBRARIES[library]()
    with multiprocessing.get_context("fork").Pool(jobs) as pool:
        results = pool.imap(_layers_at, range(len(_models)))
        for model, result in zip(_models, results, strict=True):
            yield model.name, *result
