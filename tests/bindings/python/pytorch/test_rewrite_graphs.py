"""The rewrites on whole graphs: types, sizes, layouts and notes. No kernel runs."""

import pytest
import torch
import torch.nn.functional as F
from plain import rewritten
from rewrites import C, conv, fused, inputs, left_on_images, random_program, same_results
from torch import nn

from kiln.torch._compile.nodes import operation


def in_bf16(function, *arguments):
    """Rounds no more often than eager does, so it is no further from f32."""

    def autocast(*args):
        with torch.autocast("cpu", torch.bfloat16):
            return function(*args)

    result, want = rewritten(autocast, frozen=False), function(*arguments)
    got, eager = result.call(*arguments), autocast(*arguments)
    assert got.dtype == eager.dtype
    assert (got - want).norm() < 1.2 * (eager - want).norm()
    return result


def test_autocast_with_a_gate_and_a_pair():
    def function(x, w, g, b):
        point = w[:, :, :1, :1].contiguous()
        x = F.silu(F.group_norm(conv(x, w, b).float(), 2, g, b))
        x = F.hardswish(F.batch_norm(conv(x, w), b, g, g, b))
        gate = conv(conv(x.mean((2, 3), True), point, b, 0).relu(), point, b, 0).sigmoid()
        x = conv(x * gate.expand_as(x), w)
        return conv(conv(x, w).relu(), point, padding=0) + x

    result = in_bf16(function, *inputs(128, 64))
    assert left_on_images(result) == {"convert_element_type"}
    assert sum(operation(node) == "convert_element_type" for node in result.graph.nodes) < 12
    assert [note.fused for note in result.notes] == [
        "bias, statistics",
        "prologue(a, b, silu), scale, bias, expression, statistics",
        "bias, relu",
        "the layer before, bias, sigmoid",
        "prologue(a)",
        "relu",
        "the layer before, residual",
    ]


def test_symbolic_sizes():
    def function(x, w, g, b):
        x = conv(F.pad(F.interpolate(x, scale_factor=2), (1, 0, 0, 1), "reflect"), w, padding=0)
        x = conv(F.pad(F.group_norm(x, 2, g, b).relu(), (1, 1, 0, 0), "circular"), w, padding=0)
        return F.normalize(x.reshape(x.shape[0], C, -1), dim=1), x.shape[2] * x.shape[3]

    first = inputs(6, 5, batch=3)
    torch._dynamo.mark_dynamic(first[0], [0, 3])
    result = rewritten(function, dynamic=True)
    for arguments in (first, inputs(6, 9)):
        same_results(result, function, arguments)
    assert left_on_images(result) == set()


def test_sizes_that_are_not_plain_arithmetic():
    def function(x, w):
        y = conv(x, w)
        cases = F.interpolate(y, scale_factor=1.5), F.pad(y, (0, -y.shape[2] % 4)), y[..., 2:]
        return [F.pad(conv(case, w, stride=2), (0, 1), "reflect") for case in cases]

    x, w, *_ = inputs(7)
    torch._dynamo.mark_dynamic(x, 2)
    result = rewritten(function, dynamic=True)
    for each_x in (x, inputs(10)[0]):
        same_results(result, function, (each_x, w))


def test_a_note_names_its_module():
    model = nn.Sequential(nn.ReLU(), nn.ModuleDict({"inner": nn.Conv1d(C, C, 1)}))
    result = rewritten(lambda x: model[1]["inner"](x), dynamic=True)
    with torch.no_grad():
        result.call(inputs(3)[0])
    assert [note.layer for note in result.notes] == ["1.inner"]


def test_what_is_padding_at_one_size_only_stays():
    def function(x, w):
        clamped = torch.arange(-1, x.shape[2] + 1).clamp(0, 6)
        cases = torch.cat([x[..., 6:7], x], -1), x.roll(7, 2), x[..., clamped]
        return [conv(case, w, padding=0) for case in cases]

    x, w, *_ = inputs(7)
    torch._dynamo.mark_dynamic(x, 2)
    result = rewritten(function, dynamic=True)
    for each_x in (x, inputs(9)[0]):
        same_results(result, function, (each_x, w))


def test_layers_that_are_refused_or_unknown_stay():
    def function(x, w, *_):
        return (
            conv(x.double(), w.double()).relu(),
            conv(x[:0], w).relu(),
            conv(x, w, stride=2).relu(),
        )

    result = rewritten(function, refusal=lambda node: "strided" if node.args[3][0] > 1 else None)
    same_results(result, function, inputs(6, 5))
    assert sum(operation(node) == "convolution" for node in result.graph.nodes) == 3
    assert all(note.why and not note.fused for note in result.notes)


def test_only_a_lone_layer_stays_channels_first():
    x, w, *_ = inputs(9)
    result = rewritten(lambda x, w: (conv(x, w), conv(conv(x, w).sin(), w)))
    result.call(x.contiguous(), w)
    lone, linked = result.graph.output_node().args[0]
    assert (lone.meta["val"].stride(2), linked.meta["val"].stride(1)) == (1, 1)


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs(seed):
    fused(random_program(seed), inputs(C, C, batch=(1, 2, C)[seed % 3]), left=None)
