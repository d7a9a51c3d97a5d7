"""Small graphs for the backend's rewrites, and the check that one still computes the same."""

import math
import random

import torch
import torch.nn.functional as F
from plain import rewritten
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
