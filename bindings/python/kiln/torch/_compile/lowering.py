"""kiln::fused_convolution in Inductor, which allocates the results for the operator to write.

The compiled module announces its layers when it is loaded. So their kernels compile side by side,
and report() has their notes, also when the module comes from a cache.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from kiln._kiln import Route
from kiln.torch import _report
from kiln.torch._compile import inductor, trust
from kiln.torch._compile.concatenation import claim_slice, plan_concatenations
from kiln.torch._compile.inductor import Buffer
from kiln.torch._fused import Layer, fused_convolution, fused_convolution_out


def announce(
    calls: Sequence[tuple[trust.PlannedCall, bool]], notes: Sequence[Sequence[str]]
) -> None:
    """Each call comes with whether its sizes vary."""
    for call, sizes_vary in calls:
        Route.prepare(call, sizes_vary)
    _report.compiled_graphs.append([_report.Fusion(*note) for note in notes])


def _layouts(buffers: Sequence[Buffer]) -> tuple[trust.Layout, ...]:
    return tuple(trust.layout(b.get_dtype(), b.get_size(), b.get_stride()) for b in buffers)


@inductor.lowering_of(fused_convolution)
def _lower(tensors: Sequence[Buffer], options: str, _shape: object = None) -> list[Buffer]:
    node = inductor.current_node()
    layer = Layer.from_arguments(range(len(tensors)), options)
    inputs = [
        inductor.realized(
            inductor.constant(n) if n.op == "get_attr" else tensor, layer.channels_last
        )
        for n, tensor in zip(node.args[0], tensors, strict=True)
    ]
    values = node.meta["val"]
    layouts = [
        inductor.fixed_layout(value, claim_slice(node, index) or value.stride())
        for index, value in enumerate(values)
    ]
    residual = (layer.second or layer).epilogue.residual
    results = inductor.add_call(
        inductor.OutCall(fused_convolution_out, inputs, layouts, options, residual)
    )

    call = _layouts(inputs), _layouts(results), options, trust.device_index(values[0].device)
    numbers = [n for each in (*inputs, *results) for n in (*each.get_size(), *each.get_stride())]
    sizes_vary = any(getattr(number, "free_symbols", None) for number in numbers)
    node.meta["kiln_call"] = call, sizes_vary
    Route.prepare(call, sizes_vary)  # while Inductor compiles the rest
    return results


@inductor.as_target
def _lower_announcement(notes: Sequence[Any], device: torch.device) -> None:
    nodes = inductor.current_node().graph.nodes
    calls = dict.fromkeys(node.meta["kiln_call"] for node in nodes if "kiln_call" in node.meta)
    arguments = list(calls), [list(note) for note in notes]
    inductor.run_at_load(f"import {__name__}; {__name__}.announce{arguments!a}", device)


fx.node.has_side_effect(_lower_announcement)


def prepare_lowering(graph: fx.Graph, notes: Sequence[Sequence[str]]) -> None:
    layers = graph.find_nodes(op="call_function", target=fused_convolution)
    if not layers and not notes:
        return
    for layer in layers:
        for node in layer.all_input_nodes:
            inductor.keep_unpadded(node)
    plan_concatenations(graph)
    # On another device than its neighbours, it would split a CUDA graph.
    values = [node.meta.get("val") for node in graph.nodes]
    devices = [value.device for value in values if isinstance(value, torch.Tensor)]
    device = max(devices, key=lambda each: each.type == Route.served_device())
    with graph.inserting_before(graph.output_node()):
        arguments = [list(note) for note in notes], device
        graph.call_function(_lower_announcement, arguments).meta["val"] = None
