"""What the backend's rewrites fuse, and that the graph still computes the same. No kernel runs."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from plain import rewritten
from torch import nn
from torch.utils._pytree import tree_leaves

from kiln.torch._compile.nodes import is_tensor, operation

C = 4
VIEWS = {"", "view", "reshape", "permute", "unsqueeze", "squeeze", "slice", "split", "expand"}


def channels_last(*shape):
    return torch.randn(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


def inputs(*sizes, batch=2):
    """x, a filter, and two positive vectors."""
    w = torch.randn(C, C, *[3] * len(sizes)) / math.sqrt(C * 3 ** len(sizes))
    return channels_last(batch, C, *sizes), w, torch.rand(C) + 0.5, torch.rand(C) + 0.5


def conv(x, w, bias=None, padding=1, **options):
    return (F.conv1d, F.conv2d, F.conv3d)[x.dim() - 3](x, w, bias, padding=padding, **options)


def each(vector):
    return vector[:, None, None]


def same_results(result, function, arguments):
    pairs = zip(
        tree_leaves(result.call(*arguments)), tree_leaves(function(*arguments)), strict=True
    )
    for got, want in pairs:
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def left_on_images(result):
    """The operations that remain on what comes from the first input."""
    reached = {next(filter(is_tensor, result.graph.nodes))}
    for node in result.graph.nodes:
        if reached.intersection(node.all_input_nodes):
            reached.add(node)
    return {operation(node) for node in reached} - VIEWS - {"sym_size"}


def fused(function, arguments=None, left=(), **options):
    """What each layer took, once the results and what is left have been checked."""
    result = rewritten(function, **options)
    same_results(result, function, arguments or inputs(6, 5))
    assert left is None or left_on_images(result) == set(left)
    return [note.fused for note in result.notes]


def each_alone(build, cases, arguments=None, **options):
    """One graph for all the cases, since tracing is what takes the time."""
    return fused(lambda *args: [build(case, *args) for case in cases], arguments, **options)


def tanh_gelu(v):
    return 0.5 * v * (1 + torch.tanh(0.7978845608 * (v + 0.044715 * v**3)))


ACTIVATIONS = [
    ("relu", lambda v: torch.maximum(v, torch.zeros_like(v))),
    ("silu", F.silu),
    ("silu", lambda v: v / (1 + torch.exp(-v))),
    ("gelu", lambda v: v * 0.5 * (1 + torch.erf(v / math.sqrt(2)))),
    ("clipped_relu", F.relu6),
    ("clipped_relu", lambda v: v.relu().clamp(max=0.75)),
    ("leaky_relu", lambda v: torch.maximum(v, 0.2 * v)),
    ("elu", lambda v: F.elu(v, 0.5)),
    ("tanh", torch.tanh),
    ("expression", lambda v: v.clamp(-1, 1)),
    ("expression", lambda v: torch.where(v > 0, v, 0)),  # unlike ReLU, it hides a NaN
    ("expression", lambda v: torch.where(v > 1e20, 0, F.silu(v))),
    ("expression", lambda v: v * torch.sigmoid(1.702 * v)),
    ("expression", lambda v: F.leaky_relu(v, 0.2) * math.sqrt(2)),
    ("expression", lambda v: torch.sub(1, v.abs(), alpha=-2)),
    *(("expression", f) for f in (F.hardswish, F.hardsigmoid, F.mish, F.selu, tanh_gelu)),
]


def test_activations_are_known_by_their_values():
    names, functions = zip(*ACTIVATIONS, strict=True)
    assert each_alone(lambda f, x, w, *_: f(conv(x, w)), functions) == list(names)
    before = each_alone(lambda f, x, w, *_: conv(f(x), w), functions[1::4])
    assert before == [f"prologue({name})" for name in names[1::4]]


def test_a_margin_from_an_activations_limit_is_kept():
    cases = [
        lambda v: v.relu() + 1e-12,
        lambda v: v.clamp(min=1e-13),
        lambda v: v.tanh() * (1 - 5e-7),
        lambda v: v.clamp(-3e38, 3e38),
    ]
    assert set(each_alone(lambda f, x, w, *_: f(conv(x, w)), cases)) == {"expression"}


def test_epilogues():
    cases = [
        lambda y, x, g, b: F.batch_norm(y, b, g, g, b).relu(),
        lambda y, x, g, b: (1 - (y - each(b)) / each(g) * 3 + x) / 2,
        lambda y, x, g, b: F.silu(torch.sub(x * 0.5, F.dropout(y, training=False), alpha=3)),
        lambda y, x, g, b: (y.permute(0, 2, 3, 1) * g + x.permute(0, 2, 3, 1)).tanh(),
        lambda y, x, g, b: y.flatten(2) + x.flatten(2),
        lambda y, x, g, b: -y,
        lambda y, x, g, b: F.silu(y * each(g)) - x,
    ]
    assert each_alone(lambda f, x, w, g, b: f(conv(x, w, b), x, g, b), cases) == [
        "scale, bias, relu",
        "scale, bias, residual",
        "scale, bias, residual, silu",
        "scale, bias, residual, tanh",
        "bias, residual",
        "scale, bias",
        "scale, bias, residual, silu",
    ]


def test_what_an_epilogue_cannot_say_is_left_with_a_reason():
    cases = {
        "one residual": lambda y, x, g: y + x + x.sin(),
        "scaled for each channel": lambda y, x, g: (y + x) * each(g),
        "nothing can follow": lambda y, x, g: (y.relu() + x) * 2,
        "subtracted": lambda y, x, g: x - y.relu(),
        "for each image": lambda y, x, g: y * x[:, :, :1, :1],
        "activation has no values": lambda y, x, g: F.prelu(y, g),
    }

    def function(x, w, g, _):
        return [case(conv(x, w), x, g) for case in cases.values()]

    result = rewritten(function)
    same_results(result, function, inputs(6, 5))
    assert all(why in note.why for why, note in zip(cases, result.notes, strict=True))


def test_prologues():
    cases = [
        lambda x, g, b: F.batch_norm(x, b, g, g, b).relu(),
        lambda x, g, b: x + torch.sin(each(g) * x) ** 2 / (each(b) + 1e-9),
        lambda x, g, b: F.prelu(x, g),
        lambda x, g, b: F.hardswish(x * g.outer(b)[:2, :, None, None] - each(b)),
        lambda x, g, b: x / 8,
    ]
    assert each_alone(lambda f, x, w, g, b: conv(f(x, g, b), w), cases) == [
        "prologue(a, b, relu)",
        "prologue(a, b, expression)",
        "prologue(a, expression)",
        "prologue(a, b, expression)",
        "scale",
    ]


def test_a_tensor_that_is_stored_anyway_is_not_computed_again():
    def function(x, w, *_):
        shared, summed = x.relu(), x.sin()
        return conv(shared, w), shared, conv(summed, w) + summed, conv((x + x.flip(0)).relu(), w)

    assert fused(function, left=None) == ["", "residual", ""]


def wrapped(x):
    return torch.cat([x[..., -1:], x, x[..., :2]], -1)


BORDERS = [
    ("padding(zeros)", lambda x: F.pad(x, (0, 1, 2, 0))),
    ("padding(reflect)", lambda x: F.pad(x, (1, 2, 3, 0), "reflect")),
    ("padding(replicate)", lambda x: F.pad(x, (1, 2, 3, 0), "replicate")),
    ("padding(circular)", lambda x: F.pad(x, (1, 2, 3, 0), "circular")),
    ("padding(circular)", wrapped),
    ("padding(replicate)", lambda x: torch.cat([x[:, :, :1].repeat(1, 1, 2, 1), x], 2)),
    ("upsampling", lambda x: F.interpolate(x, scale_factor=2.0)),
    ("upsampling", lambda x: F.interpolate(x, scale_factor=(1, 3), mode="nearest-exact")),
    ("upsampling", lambda x: x.repeat_interleave(2, 2).repeat_interleave(3, 3)),
    ("prologue(relu), upsampling", lambda x: F.interpolate(x, scale_factor=2).relu()),
    ("prologue(sigmoid), padding(zeros)", lambda x: F.pad(x.sigmoid(), (1, 1))),
    (
        "prologue(tanh), upsampling, padding(reflect)",
        lambda x: F.pad(F.interpolate(x, scale_factor=2), (2, 1, 1, 3), "reflect").tanh(),
    ),
]


def test_padding_and_upsampling():
    names, cases = zip(*BORDERS, strict=True)
    assert each_alone(lambda f, x, w, *_: conv(f(x), w, padding=0), cases) == list(names)


def test_borders_that_the_library_lacks_stay():
    cases = [
        lambda x: F.pad(x, (1, 1)).sigmoid(),  # the border is no longer zero
        lambda x: F.pad(x, (1, 1), value=1.0),
        lambda x: F.pad(x, (-1, 1)),
        lambda x: F.pad(x, (1, 1, 0, 0), "reflect"),  # and then zeros
        lambda x: F.interpolate(x, scale_factor=1.5),
        lambda x: F.interpolate(F.pad(x, (1, 0)), scale_factor=2)[..., 1:].flip(3),
        lambda x: x.repeat(1, 1, 2, 1),
        lambda x: x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(2, 3),
    ]
    assert set(each_alone(lambda f, x, w, *_: conv(f(x), w), cases, left=None)) == {""}


def test_cropped_outputs():
    def function(x, w, *_):
        causal = conv(x, w, padding=2)[..., :-2].relu()
        return F.conv_transpose1d(causal, w, stride=2)[..., 1:-2].tanh()

    assert fused(function, inputs(9)) == ["padding(zeros), relu", "padding(zeros), tanh"]


def by_hand(y, axes, epsilon):
    centred = y - y.mean(axes, keepdim=True)
    return centred / torch.sqrt(centred.pow(2).mean(axes, keepdim=True) + epsilon)


def on_last_axis(function):
    return lambda y, g, b: function(y.movedim(1, -1), g, b).movedim(-1, 1)


CHANNEL_NORMS = [
    ("l2 norm, silu", lambda y, g, b: F.silu(F.normalize(y, dim=1, eps=1.5) * 2 * each(g))),
    ("rms norm", lambda y, g, b: y * torch.rsqrt((y * y).mean(1, keepdim=True) + 0.1)),
    ("rms norm", lambda y, g, b: y / (y.square().sum(1) + 0.3).sqrt().unsqueeze(1)),
    ("rms norm", on_last_axis(lambda y, g, b: F.rms_norm(y, (C,), g, 0.1))),
    ("layer norm, gelu", on_last_axis(lambda y, g, b: F.gelu(F.layer_norm(y, (C,), g, b, 0.1)))),
    ("layer norm", lambda y, g, b: each(g) * by_hand(y, 1, 0.1) + each(b)),
    ("layer norm", lambda y, g, b: (y - y.mean(1, True)) * (y.var(1, keepdim=True) + 1) ** -0.5),
]


@pytest.mark.parametrize("keeps_y", [False, True])
def test_channel_norms(keeps_y):
    def build(norm, x, w, g, b):
        y = conv(x, w)
        return (norm(y, g, b), y) if keeps_y else norm(y, g, b)

    names, cases = zip(*CHANNEL_NORMS[::3] if keeps_y else CHANNEL_NORMS, strict=True)
    assert each_alone(build, cases) == list(names)


def test_what_only_looks_like_a_channel_norm_stays():
    cases = [
        lambda y: F.normalize(y, dim=2),
        lambda y: F.normalize(y, p=1, dim=1),
        lambda y: y / (y.norm(dim=1, keepdim=True) + 0.1),
        lambda y: y * torch.rsqrt(y.var(1, keepdim=True) + 0.1),
        lambda y: y / y.square().mean(1).sqrt(),  # the images line up with the channels
    ]
    arguments = inputs(6, 5, batch=C)
    assert set(each_alone(lambda f, x, w, *_: f(conv(x, w)), cases, arguments, left=None)) == {""}


@pytest.mark.parametrize(("sizes", "batch"), [((7,), 2), ((6, 5), 1), ((3, 4, 5), 3)])
def test_group_and_instance_norms_leave_nothing_between_layers(sizes, batch):
    def function(x, w, g, b):
        x = conv(F.silu(F.group_norm(conv(x, w), 2, g, b, 0.1)), w) + x
        x = conv(F.leaky_relu_(F.instance_norm(x, weight=g, bias=b)), w)
        return conv(by_hand(x, list(range(2, x.dim())), 0.1), w)

    assert fused(function, inputs(*sizes, batch=batch)) == [
        "statistics",
        "prologue(a, b, silu), residual, statistics",
        "prologue(a, b, leaky_relu), statistics",
        "prologue(a, b)",
    ]


def test_group_norms_of_what_no_single_layer_makes():
    def function(x, w, g, b):
        shift = x.amax((2, 3), keepdim=True)
        first = conv(F.group_norm(x, 2, g).relu(), w)
        second = conv(F.group_norm(first + shift, 1, g, b) * (1 + shift) + shift, w)
        both = F.group_norm(torch.cat([first, second], 1), 4)
        return conv(both, w.repeat(1, 2, 1, 1)), F.group_norm(second.flatten(2), 2, g, b)

    assert fused(function, left=None) == [
        "prologue(a, b, relu), statistics",
        "prologue(a, b), statistics",
        "prologue(a, b)",
    ]


def test_a_norm_whose_weights_come_from_the_layer_makes_no_cycle():
    def function(x, w, g, b):
        y = conv(x, w)
        weight = y.amax((0, 2, 3))
        return F.group_norm(y, 2, weight, b), F.normalize(y, dim=1) * each(weight)

    assert fused(function, left=None) == ["l2 norm, statistics"]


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


def random_program(seed):
    """Each operation reads earlier values, mostly the last, and any value may be an output."""
    draw = random.Random(seed)
    _, activation = draw.choice(ACTIVATIONS)
    _, norm = draw.choice(CHANNEL_NORMS)
    mode = draw.choice(["constant", "reflect", "replicate", "circular"])
    operations = [
        *[lambda u, v, w, g, b: conv(u, w, b)] * 4,
        lambda u, v, w, g, b: conv(u, w[:, :, :1, :1], padding=0),
        lambda u, v, w, g, b: F.conv_transpose2d(u, w, padding=1),
        lambda u, v, w, g, b: conv(F.pad(u, (2, 0, 1, 1), mode), w, padding=0),
        lambda u, v, w, g, b: conv(F.interpolate(u, scale_factor=2), w, stride=2),
        lambda u, v, w, g, b: activation(u),
        lambda u, v, w, g, b: u + v,
        lambda u, v, w, g, b: (v - u) / 2,
        lambda u, v, w, g, b: u * v.sigmoid(),
        lambda u, v, w, g, b: u * v.mean((2, 3), keepdim=True).sigmoid(),
        lambda u, v, w, g, b: u + v.mean((0, 2, 3), keepdim=True),
        lambda u, v, w, g, b: u * each(g),
        lambda u, v, w, g, b: each(b) - u,
        lambda u, v, w, g, b: u.clone() * 1.0,
        lambda u, v, w, g, b: u.transpose(2, 3),
        lambda u, v, w, g, b: u.transpose(1, 2),
        lambda u, v, w, g, b: F.group_norm(u, 2, g, b, 0.2),
        lambda u, v, w, g, b: norm(u, g, b),
    ]
    program = [
        (draw.choice(operations), draw.choice([-1, -1, -1, draw.randint(0, i)]), draw.randint(0, i))
        for i in range(14)
    ]
    outputs = [-1, *draw.sample(range(1, len(program)), 2)]

    def function(x, w, g, b):
        values = [x]
        for step, first, second in program:
            values.append(step(values[first], values[second], w, g, b))
        return [values[index] for index in outputs]

    return function


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs(seed):
    fused(random_program(seed), inputs(C, C, batch=(1, 2, C)[seed % 3]), left=None)
