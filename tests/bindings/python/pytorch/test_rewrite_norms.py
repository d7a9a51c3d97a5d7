"""The norms that a layer takes over. No kernel runs."""

import pytest
import torch
import torch.nn.functional as F
from rewrites import CHANNEL_NORMS, C, by_hand, conv, each, each_alone, fused, inputs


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


def test_a_norm_with_a_negative_epsilon_stays():
    def function(x, w, g, b):
        return F.group_norm(conv(x, w), 2, g, b, -1e-3)

    assert not any(fused(function, left=None))


def test_a_norm_whose_weights_come_from_the_layer_makes_no_cycle():
    def function(x, w, g, b):
        y = conv(x, w)
        weight = y.amax((0, 2, 3))
        return F.group_norm(y, 2, weight, b), F.normalize(y, dim=1) * each(weight)

    assert fused(function, left=None) == ["l2 norm, statistics"]
