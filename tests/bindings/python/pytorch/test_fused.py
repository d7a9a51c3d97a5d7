"""kiln::fused_convolution, against the operations that it stands for."""

import time

import pytest
import torch
import torch.nn.functional as F
from rig import integers, kt
from torch.testing import assert_close

from kiln.torch._fused import (
    Activation,
    ChannelNorm,
    Epilogue,
    Layer,
    Prologue,
    Second,
    Statistics,
    fused_convolution,
    fused_convolution_out,
)


def run(layer):
    return dict(zip(layer.results(), fused_convolution(*layer.arguments()), strict=True))


def reals(*shape):
    return integers(*shape, dtype=torch.float32)


def test_a_decoders_layer():
    x, w, skip = reals(2, 4, 3, 2), reals(6, 4, 3, 3), reals(2, 6, 5, 4)
    (a, b), (bias, gain, shift) = reals(2, 8).chunk(2, 1), reals(3, 6)
    ours = run(
        Layer(
            *(x, w),
            pad_low=(1, 1),
            pad_high=(0, 1),
            padding="reflect",
            upsample=(2, 2),
            prologue=Prologue(a, b, Activation("leaky_relu", 0.25)),
            epilogue=Epilogue(bias=bias, residual=skip, alpha=0.5, beta=-2, gamma=3),
            statistics=Statistics("image", 3, gain, shift),
            epsilon=10,
        )
    )
    source = F.leaky_relu(a[..., None, None] * x + b[..., None, None], 0.25)
    source = F.pad(F.interpolate(source, scale_factor=2), (1, 1, 1, 0), "reflect")
    y = F.conv2d(source, w / 2, 3 * bias) - 2 * skip
    assert_close(ours["y"], y)
    assert_close((ours["variance"], ours["mean"]), torch.var_mean(y, (2, 3), correction=0))
    normalized = ours["next_a"][..., None, None] * y + ours["next_b"][..., None, None]
    assert_close(normalized, F.group_norm(y, 3, gain, shift, 10))


def test_a_pair_and_a_channel_norm():
    x, w0, w1, skip = reals(1, 3, 7), reals(4, 3, 2), reals(5, 4, 1), reals(1, 5, 6)
    scale0, (scale1, gain) = reals(4), reals(2, 5)
    late = Epilogue(
        scale1, None, skip, beta=2, activation=Activation("relu"), residual_after_activation=True
    )
    ours = run(
        Layer(
            *(x, w0),
            epilogue=Epilogue(scale0, activation=Activation("clipped_relu", 2)),
            second=Second(w1, late),
            channel_norm=ChannelNorm("l2", gain, activation=Activation("elu", 0.5)),
        )
    )
    middle = (F.conv1d(x, w0) * scale0[:, None]).clamp(0, 2)
    y = (F.conv1d(middle, w1) * scale1[:, None]).relu() + 2 * skip
    assert_close(ours, {"y": y, "normalized": F.elu(F.normalize(y) * gain[:, None], 0.5)})
    assert ours["y"].stride() == (30, 1, 5)


def test_slices_are_read_and_written_where_they_lie():
    whole, w = integers(1, 24, 2, 2, 3), integers(8, 8, 1, 1, 1)
    expected = whole.clone()
    x, skip, y = whole.chunk(3, 1)
    expected[:, 16:] = F.conv_transpose3d(x.float(), w.float()) + skip
    tensors, options = Layer(x, w, transposed=True, epilogue=Epilogue(residual=skip)).arguments()
    owners = x._use_count(), y._use_count()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fused_convolution_out(tensors, [y], options)
    assert torch.equal(whole, expected)
    assert "aten::copy_" not in {event.name for event in profile.events()}
    assert (x._use_count(), y._use_count()) == owners
    assert "f16 8x8x1x1x1 channels-last residual" in {row.layer for row in kt.report().rows}


def test_tuning_leaves_a_residual_in_the_output_alone():
    x, w, y = integers(1, 8, 1, 2), integers(8, 8, 1, 1), integers(1, 8, 1, 2)
    step, expected = F.conv2d(x.float(), w.float()), y.float()
    tensors, options = Layer(x, w, epilogue=Epilogue(residual=y)).arguments()
    deadline = time.monotonic() + 120
    with torch.backends.cudnn.flags(True, benchmark=True):
        while "tuned" not in [row.why for row in kt.report().rows if row.input == "1x8x1x2"]:
            assert time.monotonic() < deadline
            y.copy_(expected)
            fused_convolution_out(tensors, [y], options)
            assert torch.equal(y.float(), expected + step)
            time.sleep(0.05)


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        (
            lambda: {"prologue": Prologue(reals(3))},
            "a must be f32 of shape 2, but is f32 of shape 3",
        ),
        (lambda: {"prologue": Prologue(reals(1, 2), reals(2))}, "b must be f32 of shape 1x2"),
        (lambda: {"epilogue": Epilogue(reals(3), integers(3))}, "scale must be f16"),
        (lambda: {"statistics": Statistics(weight=reals(3))}, "a weight and a bias, or neither"),
        (lambda: {"padding": "mirror"}, "padding can't be 'mirror'"),
    ],
)
def test_parts_that_dont_fit_are_explained(parts, words):
    with pytest.raises(RuntimeError, match=words):
        run(Layer(reals(1, 2, 4), reals(3, 2, 1), **parts()))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("{", "options are invalid"),
        ('{"x":0,"weight":0}', "two uses"),
        ('{"x":0,"weight":9}', "a use for each input"),
        ('{"x":0,"weight":1,"statistics":{}}', "3 results, but was given 2 and 1"),
    ],
)
def test_options_that_dont_fit_are_explained(options, words):
    with pytest.raises(RuntimeError, match=words):
        fused_convolution_out([reals(1, 2, 4), reals(3, 2, 1)], [reals(1, 3, 4)], options)
