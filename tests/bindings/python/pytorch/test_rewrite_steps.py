"""The pointwise steps that become a layer's epilogue or prologue. No kernel runs."""

import torch
import torch.nn.functional as F
from plain import rewritten
from rewrites import ACTIVATIONS, conv, each, each_alone, fused, inputs, same_results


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
