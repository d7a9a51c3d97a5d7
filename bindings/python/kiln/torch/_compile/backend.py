"""The backend is Inductor with two more passes: one fuses, and one readies the lowering."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

import kiln
from kiln._kiln import Route
from kiln.torch._compile import inductor, layouts, lowering, training, trust
from kiln.torch._compile.rewrite import KEPT_WHOLE, rewrite
from kiln.torch._report import Fusion


@functools.cache
def _source_hash() -> bytes:
    files = sorted(map(str, Path(__file__).parents[1].rglob("*.py")))
    return bytes(inductor.get_hash_for_files(tuple(files), kiln.__version__))


class _Pass(inductor.CustomGraphPass):
    def __init__(self, run: Callable[[fx.Graph], None], precision: str | None) -> None:
        self.run, self.precision = run, precision

    def __call__(self, graph: fx.Graph) -> None:
        self.run(graph)

    def uuid(self) -> object:
        """What the passes depend on, and Inductor's own keys lack."""
        cudnn = torch.backends.cudnn
        switches = cudnn.enabled, cudnn.conv.fp32_precision, self.precision
        return _source_hash(), Route.served_device(), *switches


def _not_in_fp8(note: Fusion) -> Fusion:
    reasons = note.why, "not in fp8: its graph has gradients"
    return note._replace(why="; ".join(filter(None, reasons)))


class _Compilation:
    """Of one of Dynamo's graphs."""

    def __init__(self, frozen: bool, fp8: bool) -> None:
        self.frozen, self.fp8 = frozen, fp8
        self.notes: list[Sequence[str]] = []

    def fuse(self, graph: fx.Graph) -> None:
        """On the functional ATen graph, before it is frozen or split into forward and backward."""
        convolves = graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default)
        trains = training.has_gradients(graph)
        if not trains:
            layouts.decompose(graph, training.KEPT_WHOLE - KEPT_WHOLE)
        if convolves:
            layouts.pin_strides(graph)
            if trains:
                notes = training.rewrite(graph)
                self.notes += map(_not_in_fp8, notes) if self.fp8 else notes
            else:
                estimate = trust.estimate_us if self.fp8 else None
                self.notes += rewrite(graph, trust.refusal, self.frozen, estimate)
        layouts.decompose(graph, KEPT_WHOLE | training.KEPT_WHOLE)
        layouts.settle(graph)
        if trains and convolves:
            training.finish(graph)
        elif self.frozen:
            layouts.reorder_filters(graph)

    def prepare_lowering(self, graph: fx.Graph) -> None:
        notes, self.notes = self.notes, []
        lowering.prepare_lowering(graph, notes)


def backend(
    model: fx.GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    options = dict(options or {})
    if (precision := options.pop("precision", None)) not in (None, "fp8"):
        raise ValueError(f"the option precision must be 'fp8' or None, but is {precision!r}")
    settings = inductor.settings_for(mode, options)
    if not inductor.writes_python(settings):
        warnings.warn("Kiln fuses nothing under cpp_wrapper or fx_wrapper", stacklevel=1)
        return inductor.compile_fx(model, inputs, config_patches=settings)
    # Dynamo makes the weights inputs, which can't be frozen, unless the global setting is on.
    freezes = settings.get("freezing", inductor.config.freezing) and not torch.is_grad_enabled()
    frozen = bool(freezes and list(model.parameters()))
    compilation = _Compilation(frozen, fp8=precision == "fp8")
    for name, run in (
        ("joint_custom_pre_pass", compilation.fuse),
        ("post_grad_custom_post_pass", compilation.prepare_lowering),
    ):
        inductor.add_pass(settings, name, _Pass(run, precision))

    trains = torch.is_grad_enabled() and any(
        isinstance(value, Tensor) and value.requires_grad for value in inputs
    )
    table = inductor.Decompositions(sorted(map(str, training.KEPT_WHOLE if trains else KEPT_WHOLE)))
    return inductor.compile_fx(model, inputs, config_patches=settings, decompositions=table)


backend.reset = inductor.reset_cuda_graphs  # type: ignore[attr-defined]
