"""The backend's option `precision`: which layers move to fp8, and what their rounding keeps."""

import math
import re

import pytest
import rewrites
import torch
import torch.nn.functional as F
from plain import always_gains, rewritten
from rig import DEVICE, kt
from torch import nn
from torch._inductor import config
from torch._inductor.utils import run_and_get_code

from kiln.torch._compile import bounds, precision, trust
from kiln.torch._compile.nodes import operation

C = 32
SIZES = torch.logspace(-6, 0, C)  # of a filter's channels
BOUNDED, MEASURED = "fp8(bounded by its norm)", "fp8(measured)"
FP8 = {"precision": "fp8"}
# Each of two factors has 3 bits of fraction, which makes about 0.038.
ROUNDING = 0.05


def image(*sizes, batch=2):
    return torch.randn(batch, *sizes, C).movedim(-1, 1)


def weights():
    """A filter, and a norm's weight and bias."""
    w = torch.randn(C, C, 3, 3) * SIZES.view(-1, 1, 1, 1)
    return w, 3 * torch.randn(C), torch.randn(C)


def copied(x):
    """By a layer, which can then take a norm or give its statistics."""
    return F.conv2d(x, torch.eye(C).view(C, C, 1, 1))


def each(vector):
    return vector[..., None, None]


def distance(got, want):
    return (got - want).double().norm() / want.double().norm()


def error(got, want):
    """Every channel counts alike."""
    return distance(got / each(SIZES), want / each(SIZES))


def choice(note):
    return note.fused.split(", ")[0] if "fp8" in note.fused else note.why.partition("in fp8: ")[2]


BEFORE = {
    "group norm": (BOUNDED, lambda x, g, b: F.silu(F.group_norm(copied(x), 4, g, b))),
    "instance norm": (BOUNDED, lambda x, g, b: F.leaky_relu(F.instance_norm(x), 3)),
    "shifted": (BOUNDED, lambda x, g, b: F.group_norm(x, 1) * each(b) - 5 * each(g)),
    "modulated": (MEASURED, lambda x, g, b: F.group_norm(x, 1) * each(torch.stack([g, b]))),
    "other silu": (BOUNDED, lambda x, g, b: (v := F.group_norm(x, 4, g)) / (1 + (-v).exp())),
    "layer's norm": (BOUNDED, lambda x, g, b: F.silu(F.normalize(copied(x), dim=1) * each(g))),
    "lone norm": (BOUNDED, lambda x, g, b: F.layer_norm(x.movedim(1, 3), [C]).movedim(3, 1)),
    "last axis": (MEASURED, lambda x, g, b: F.layer_norm(x.mT, [12], g[:12], b[:12]).mT),
    "masked": (MEASURED, lambda x, g, b: x.relu() * g[:12, None]),
    "two norms": (BOUNDED, lambda x, g, b: torch.cat([F.group_norm(x, 4, s) for s in (g, b)], 3)),
    "a norm and more": (MEASURED, lambda x, g, b: torch.cat([x.relu(), F.group_norm(x, 4)], 3)),
    "activation": (MEASURED, lambda x, g, b: copied(x).relu()),
    "steep function": (MEASURED, lambda x, g, b: F.group_norm(x, 4) ** 3),
}


def sandwich(before):
    return lambda x, w, g, b: copied(F.conv2d(before(x, g, b), w, padding=1))


@pytest.mark.parametrize("name", BEFORE)
def test_an_outlier_is_neither_clipped_nor_nan(name):
    kind, before = BEFORE[name]
    function, x, rest = sandwich(before), image(12, 12), weights()
    result = rewritten(function, fp8=always_gains)
    assert error(result.call(x, *rest), function(x, *rest)) < ROUNDING
    assert choice(result.notes[-2]) == kind
    # A lone spike attains a norm's bound, in the channel with the largest weight.
    for spike in (1e4, -1e4, 1e15):
        x[0, rest[1].abs().argmax(), 5, 5] = spike
        got, want = result.call(x, *rest), function(x, *rest)
        assert got.isfinite().all()
        assert error(got[:1, :, 4:7, 4:7], want[:1, :, 4:7, 4:7]) < 2 * ROUNDING


def test_an_infinity_shows_and_spares_the_other_images():
    function, x, rest = sandwich(lambda x, *_: x.relu()), image(6, 6), weights()
    x[0, 0, 0, 0] = math.inf
    got = rewritten(function, fp8=always_gains).call(x, *rest)
    assert not got[0, :, :2, :2].isfinite().any()
    assert error(got[1:], function(x, *rest)[1:]) < 2 * ROUNDING


def test_an_infinite_weight_of_a_norm_shows():
    function, (w, g, b) = sandwich(BEFORE["group norm"][1]), weights()
    b[0] = math.inf
    assert not rewritten(function, fp8=always_gains).call(image(4, 4), w, g, b).isfinite().any()


def test_zeros_stay_zeros():
    result = rewritten(sandwich(lambda x, *_: x.relu()), fp8=always_gains)
    w, g, b = weights()
    assert not result.call(0 * image(4, 4), 0 * w, g, b).any()
    assert choice(result.notes[0]) == MEASURED


def test_a_bound_follows_a_symbolic_size():
    function, (w, g, b) = sandwich(BEFORE["group norm"][1]), weights()
    result = rewritten(function, dynamic=True, fp8=always_gains)
    for size in (3, 40):
        x = image(size, size + 1)
        x[0, g.abs().argmax(), 1, 1] = 1e4 * g[g.abs().argmax()].sign()
        torch._dynamo.mark_dynamic(x, (2, 3))
        assert error(result.call(x, w, g, b), function(x, w, g, b)) < 2 * ROUNDING
    assert choice(result.notes[1]) == BOUNDED


def test_a_norm_of_very_many_values_is_measured(monkeypatch):
    monkeypatch.setattr(bounds, "_MOST_VALUES", 4 * 4 * C // 4)
    for size, kind in ((4, BOUNDED), (5, MEASURED)):
        result = rewritten(sandwich(BEFORE["group norm"][1]), fp8=always_gains)
        result.call(image(4, size), *weights())
        assert choice(result.notes[1]) == kind


def network(x, w):
    x = F.conv2d(x[:, :3], w[:, :3], padding=1).relu()
    x = F.conv2d(x, w[:, :1], padding=1, groups=C).relu()
    x = F.conv2d(F.pad(F.max_pool2d(x, 2), (1, 1, 1, 1), "reflect"), w)
    x = x + F.conv_transpose2d(F.silu(x), w, padding=1)
    x = F.conv2d(F.interpolate(x, scale_factor=2), w, padding=1).relu()
    return F.conv2d(x, w)


def test_sensitive_layers_stay_and_say_why():
    result = rewritten(network, fp8=always_gains)
    arguments = image(12, 12), torch.randn(C, C, 3, 3) / 16
    assert distance(result.call(*arguments), network(*arguments)) < 2 * ROUNDING
    assert list(map(choice, result.notes)) == [
        "one end has 3 channels to a group",
        "one end has 1 channel to a group",
        MEASURED,
        MEASURED,
        "a layer's result reaches it through no norm or activation",
        "it is a last layer",
    ]
    assert "padding(reflect)" in result.notes[2].fused


def test_a_graphs_input_is_named_even_if_it_is_only_a_part():
    result = rewritten(sandwich(lambda x, *_: torch.cat([x, x.relu()], 2)), fp8=always_gains)
    result.call(image(2, 2), *weights())
    assert choice(result.notes[0]).startswith("an input of the graph reaches it")


def test_a_layer_that_would_not_gain_is_left_as_it_was():
    function, arguments = sandwich(BEFORE["group norm"][1]), (image(4, 4), *weights())
    asked, unasked = rewritten(function, fp8=lambda layer: 100), rewritten(function)
    assert torch.equal(asked.call(*arguments), unasked.call(*arguments))
    assert choice(asked.notes[1]) == "the cost model expects 102 us, against 100"
    assert [*map(operation, asked.graph.nodes)] == [*map(operation, unasked.graph.nodes)]
    assert "fp8" not in str(unasked.notes)


@pytest.mark.parametrize("seed", range(8))
def test_scales_and_bounds_alone_change_nothing(seed, monkeypatch):
    """Without the rounding, a wrong scale or a clipped value can't hide."""
    monkeypatch.setattr(precision, "_E4M3", torch.float32)
    monkeypatch.setattr(precision, "reason_to_keep", lambda site: None)
    arguments = rewrites.inputs(rewrites.C, rewrites.C, batch=1 + seed % 2)
    taken = rewrites.fused(rewrites.random_program(seed), arguments, left=None, fp8=always_gains)
    assert all(each.startswith("fp8") for each in taken)


def test_an_unknown_precision_is_refused():
    with pytest.raises(Exception, match="precision must be 'fp8' or None, but is 'int8'"):
        torch.compile(torch.relu, backend="kiln", options={"precision": "int8"})(torch.ones(1))


def decoder(channels, size):
    def conv():
        return nn.Conv2d(channels, channels, 3, padding=1)

    model = nn.Sequential(
        conv(), nn.GroupNorm(4, channels), nn.SiLU(), conv(), nn.ReLU(), conv(), conv()
    )
    model.to(DEVICE, torch.bfloat16, memory_format=torch.channels_last)
    x = torch.randn(2, size, size, channels, device=DEVICE, dtype=torch.bfloat16)
    return model, x.movedim(-1, 1)


def last_choices():
    return list(map(choice, kt.report().fusions[-4:]))


@pytest.mark.usefixtures("gpu", "fresh_compiler")
@pytest.mark.parametrize(("freezing", "dynamic"), [(False, True), (True, False)])
@torch.no_grad()
def test_the_backend_runs_fp8_only_when_asked(freezing, dynamic, monkeypatch):
    monkeypatch.setattr(trust, "estimate_us", always_gains)
    model, x = decoder(C, 8)
    with config.patch(freezing=freezing):
        compiled = torch.compile(model, backend="kiln", options=FP8, dynamic=dynamic)
        y, (code,) = run_and_get_code(compiled, x)
        assert ROUNDING / 4 < distance(y, model(x)) < 2 * ROUNDING
        assert last_choices()[1:3] == [BOUNDED, MEASURED]
        assert any(row.layer.startswith("e4m3") and row.kiln_calls for row in kt.report().rows)
        if freezing:  # the filter, its bias and both scales are folded
            assert re.search(
                r"convolution_out\(\[buf\d+(, _frozen_param\d+){4}\]\S* \S+ \S+quantization", code
            )
        else:
            model[3].weight.mul_(-1000)
            assert distance(compiled(x), model(x)) < 2 * ROUNDING
        unasked = torch.compile(model, backend="kiln", dynamic=dynamic)
        assert distance(unasked(x), model(x)) < ROUNDING / 4


@pytest.mark.usefixtures("gpu", "fresh_compiler")
@torch.no_grad()
def test_the_cost_model_moves_a_large_layer_and_not_a_small_one():
    for channels, size, moves in ((512, 128, True), (C, 4, False)):
        model, x = decoder(channels, size)
        y = torch.compile(model, backend="kiln", options=FP8, dynamic=False)(x)
        assert last_choices()[1].startswith(BOUNDED if moves else "the cost model expects")
        assert distance(y, model(x)) < 2 * ROUNDING


@pytest.mark.usefixtures("gpu", "fresh_compiler")
def test_what_rounding_takes_past_a_bound_saturates():
    narrow = torch.compile(lambda x: (2 * x).to(torch.float8_e4m3fn), backend="kiln")
    got = narrow(torch.tensor([240, -1e9, math.nan], device=DEVICE)).float().tolist()
    assert got[:2] == [448, -448] and math.isnan(got[2])


@pytest.mark.usefixtures("fresh_compiler")
def test_a_graph_with_gradients_says_that_it_stays():
    layer = nn.Conv2d(8, 8, 1, bias=False).to(DEVICE, memory_format=torch.channels_last)
    x = torch.randn(1, 2, 2, 8, device=DEVICE).movedim(-1, 1)
    torch.testing.assert_close(torch.compile(layer, backend="kiln", options=FP8)(x), layer(x))
    assert choice(kt.report().fusions[-1]) == "its graph has gradients"
