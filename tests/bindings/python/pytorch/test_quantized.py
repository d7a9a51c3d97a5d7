"""conv and conv_transpose on float8 and int8 tensors."""

from fractions import Fraction

import pytest
import torch
import torch.nn.functional as F
from rig import DEVICE, compiles, integers, kt
from torch.testing import assert_close

import kiln

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def reals(*shape):
    return integers(*shape, dtype=torch.float32)


def on_device(values):
    return torch.tensor(values, dtype=torch.float32, device=DEVICE)


def same(got, want):
    assert got.dtype == want.dtype
    assert_close(got.float(), want.float(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("source", "filter_", "last"),
    [(E4M3, E4M3, True), (E5M2, E4M3, False), (torch.int8,) * 2 + (True,)],
)
def test_scales_on_the_host_and_on_the_device(source, filter_, last):
    x, w = integers(2, 32, 5, 4, last=last), integers(16, 32, 3, 3, last=last)
    bias, skip, scales = reals(16), reals(2, 16, 5, 4), 2 ** reals(16)
    y = kt.conv(
        *(x.to(source), w.to(filter_), bias),
        padding="same",
        residual=skip,
        activation="relu",
        x_scale=Fraction(1, 2),  # as NumPy's scalars are, it is a number but no float
        weight_scale=scales,
        residual_scale=on_device(3),
    )
    want = F.conv2d(x.float() / 2, w * scales.view(-1, 1, 1, 1), bias, padding=1) + 3 * skip
    same(y, want.relu())
    assert y.is_contiguous(memory_format=torch.channels_last if last else torch.contiguous_format)


@pytest.mark.parametrize(("dtype", "low", "high"), [(E4M3, -448, 448), (torch.int8, -128, 127)])
def test_an_8_bit_output_saturates_and_amax_tells(dtype, low, high):
    x, w, amax = reals(16, 9), reals(16, 16, 3), on_device([1e9])
    want = F.conv1d(x, w)
    for index, scale in enumerate((2, 1 / 64)):
        before = compiles()
        y = kt.conv(
            x.to(dtype), w.to(dtype), output_scale=on_device(scale), output_dtype=dtype, amax=amax
        )
        stored = (want / scale).clamp(low, high)
        same(y, (stored if dtype == E4M3 else stored.round()).to(dtype))
        assert amax == want.abs().max()
        assert index == 0 or compiles() == before
    assert amax / scale > high


def test_the_bare_sum_is_exact():
    x, w = (torch.randint(100, 128, (n, 256, 3, 3), dtype=torch.int8) for n in (1, 8))
    y = kt.conv(x.to(DEVICE), w.to(DEVICE), output_dtype=torch.int32)
    want = (x.long() * w.long()).sum((1, 2, 3))
    assert y.dtype == torch.int32 and y.flatten().tolist() == want.tolist()
    assert want.min() > 2**24


def test_a_transposed_layer_has_a_scale_for_each_channel_of_its_output():
    x, w, scales = reals(1, 16, 3, 3), reals(16, 8, 2, 2), 2 ** reals(8)
    options = {"stride": 2, "dilation": 3, "output_padding": 2}
    y = kt.conv_transpose(
        x.to(E4M3), w.to(E4M3), weight_scale=scales, output_dtype=torch.float16, **options
    )
    same(y, F.conv_transpose2d(x, w * scales.view(-1, 1, 1), **options).half())


def test_compiled():
    def layer(x, w, scale, amax):
        options = {"x_scale": scale, "weight_scale": 0.5, "output_dtype": torch.bfloat16}
        return kt.conv(x, w, amax=amax, **options), amax + 1

    x, w = reals(1, 16, 3, 3), reals(8, 16, 1, 1)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    y, more = compiled(x.to(E4M3), w.to(E4M3), on_device(4), on_device(0))
    want = 2 * F.conv2d(x, w)
    same(y, want.bfloat16())
    assert more == want.abs().max() + 1


@pytest.mark.usefixtures("fresh_compiler")
def test_inductor_takes_layers_with_and_without_amax():
    def layers(x, w, amax):
        between = kt.conv(x, w, output_dtype=E4M3, output_scale=4, amax=amax)
        return kt.conv_transpose(between, w, x_scale=4)

    x, w = reals(1, 16, 3, 3).to(E4M3), reals(8, 16, 1, 1).to(E4M3)
    got, want = on_device(0), on_device(0)
    same(torch.compile(layers, backend="kiln", fullgraph=True)(x, w, got), layers(x, w, want))
    assert got == want > 0


def test_errors_name_their_cause():
    x, w = reals(1, 4, 3), reals(2, 4, 1)
    x8, w8 = x.to(E4M3), w.to(E4M3)
    for error, words, arguments, options in [
        (TypeError, "x_scale is for an x of float8_e4m3fn, .*32", (x, w), {"x_scale": 2}),
        (kiln.Error, "w must be f16, bf16, f32 or f64", (x, w8), {}),
        (TypeError, "must be torch.float8_e4m3fn, but is torch.float32", (x8, w), {}),
        (TypeError, "must be torch.int8, but is torch.uint8", (x.char(), w.byte()), {}),
        (TypeError, "or int8, but is torch.uint8", (x.byte(), w.char()), {}),
        (TypeError, "but is torch.float8_e4m3fnuz", (x.to(torch.float8_e4m3fnuz), w8), {}),
        (kiln.Error, "bias has a type that no 8-bit layer takes", (x8, w8, reals(2).byte()), {}),
        (TypeError, "amax must be a tensor, but is bool", (x8, w8), {"amax": True}),
        (ValueError, "outside the range", (x8, w8), {"x_scale": 1e-30, "weight_scale": 1e-30}),
        (kiln.Error, "e4m3 inputs give", (x8, w8), {"output_dtype": torch.int32}),
        (TypeError, "but is torch.float64", (x8, w8), {"output_dtype": torch.float64}),
        (ValueError, "output_scale must be positive", (x8, w8), {"output_scale": 0}),
        (TypeError, "weight_scale must be a tensor or a number", (x8, w8), {"weight_scale": [1]}),
        (kiln.Error, "weight_scale must be f32 .* or 2", (x8, w8), {"weight_scale": reals(3)}),
        (kiln.Error, "x_scale must be f32 with one value", (x8, w8), {"x_scale": integers(1)}),
        (ValueError, "no residual", (x8, w8), {"residual_scale": 2}),
        (RuntimeError, "no gradients", (x8, w8, reals(2).requires_grad_()), {}),
    ]:
        with pytest.raises(error, match=words):
            kt.conv(*arguments, **options)
    with pytest.raises(RuntimeError, match="no vmap"):
        torch.vmap(lambda each: kt.conv(each, w8))(x8)
    with pytest.raises(ValueError, match="a transposed layer's input channels"):
        kt.conv_transpose(x8, reals(4, 4, 1).to(E4M3), weight_scale=reals(4, 1, 1))
