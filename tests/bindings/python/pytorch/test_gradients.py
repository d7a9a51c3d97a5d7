"""The derivative and the norm's backward in kiln::fused_convolution, against autograd."""

import pytest
import torch
import torch.nn.functional as F
from rig import integers
from torch.testing import assert_close

from kiln.torch._fused import (
    Activation,
    Derivative,
    Epilogue,
    Layer,
    NormBackward,
    Statistics,
    fused_convolution,
)


def run(layer, shape=None):
    return dict(zip(layer.results(), fused_convolution(*layer.arguments(), shape), strict=True))


def reals(*shape):
    return integers(*shape, dtype=torch.float32)


def batch_norm(u, gain, shift):
    return F.batch_norm(u, None, None, gain, shift, training=True)


def group_norm(u, gain, shift):
    return F.group_norm(u, 2, gain, shift)


@pytest.mark.parametrize(
    ("norm", "per", "groups", "activation", "has_skip"),
    [(batch_norm, "channel", 6, "relu", True), (group_norm, "image", 2, "silu", False)],
)
def test_a_block_with_a_mean_far_from_zero(norm, per, groups, activation, has_skip):
    x, w0, w1, dy = reals(3, 4, 5), reals(6, 4, 1), reals(2, 6, 3), reals(3, 2, 3)
    (skip, skip_gradient), (bias, gain, shift) = reals(2, 3, 6, 5), reals(3, 6) + 0.25
    bias = bias + 300

    leaves = [each.double().requires_grad_() for each in (x, w0, bias, gain, shift)]
    result = getattr(F, activation)(norm(F.conv1d(*leaves[:3]), *leaves[3:]) + has_skip * skip)
    outputs = F.conv1d(result, w1.double()), result
    expected = torch.autograd.grad(outputs, leaves, (dy.double(), skip_gradient.double()))

    statistics = Statistics(per, groups, gain, shift)
    forward = run(Layer(x, w0, epilogue=Epilogue(bias=bias), statistics=statistics))
    raw, mean = forward["y"], forward["mean"]
    derivative = Derivative(Activation(activation), raw, a=forward["next_a"], b=forward["next_b"])
    derivative.activated = result.detach().float() if has_skip else None
    derivative.norm_groups, derivative.weight, derivative.bias_gradient = groups, gain, True
    derivative.mean, derivative.variance = mean, forward["variance"]
    epilogue = Epilogue(residual=skip_gradient)
    late = run(Layer(dy, w1, transposed=True, epilogue=epilogue, derivative=derivative))
    backward = NormBackward(raw, mean, *(late[f"next_{name}"] for name in "pqr"))
    data = run(Layer(late["y"], w0, transposed=True, norm_backward=backward))
    filters = run(Layer(x, late["y"], filter_gradient=True, norm_backward=backward), w0.shape)

    vectors = (late[f"{name}_gradient"] for name in ("bias", "norm_weight", "norm_bias"))
    ours = [each.double() for each in (data["y"], filters["y"], *vectors)]
    # a * raw + b cancels at a hundred deviations, which leaves the derivative five digits.
    assert_close(ours, list(expected), rtol=2e-4, atol=2e-4)
    assert torch.equal(data["raw_gradient"], filters["raw_gradient"])


def test_a_flat_activation_stops_an_overflow():
    dy, w, result = integers(1, 8, 4), integers(8, 8, 1).abs() + 1, integers(1, 8, 4).relu()
    dy[0, 0, 1] = torch.inf
    derivative = Derivative(Activation("relu"), activated=result, bias_gradient=True)
    ours = run(Layer(dy, w, transposed=True, derivative=derivative))
    g = torch.where(result > 0, F.conv_transpose1d(dy.float(), w.float()), 0)
    assert_close(ours, {"y": g.half(), "bias_gradient": g.sum((0, 2))}, rtol=0, atol=0)


def test_a_wide_filter_gradient_isnt_rounded():
    x, dy = integers(1, 8, 4) * 257, integers(1, 8, 4) * 129
    ours = run(Layer(x, dy, filter_gradient=True, wide=True), (8, 8, 1))["y"]
    assert_close(ours[..., 0], dy[0].float() @ x[0].float().T, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        (lambda: {"raw": reals(1, 3, 5)}, "raw must be f32 of shape 1x3x4"),
        (lambda: {"activated": reals(1, 3, 4)}, "the result of silu doesn't give its derivative"),
        (lambda: {"raw": reals(1, 3, 4), "norm_groups": 2}, "divide the 3 output channels"),
    ],
)
def test_a_derivative_that_doesnt_fit_is_explained(parts, words):
    derivative = Derivative(Activation("silu"), **parts())
    with pytest.raises(RuntimeError, match=words):
        run(Layer(reals(1, 2, 4), reals(3, 2, 1), derivative=derivative))
