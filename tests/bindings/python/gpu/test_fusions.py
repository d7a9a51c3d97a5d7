"""What a problem fuses, beside PyTorch's own operators."""

from types import SimpleNamespace

import pytest

import kiln
from kiln import conv

torch = pytest.importorskip("torch")
F = torch.nn.functional

pytestmark = pytest.mark.skipif(kiln.device_count() == 0, reason="no GPU")

X, W = conv.Tensor("f32", (2, 8, 5, 6)), conv.Tensor("f32", (12, 8, 3, 3))


def run(window, scalars=None, **parts):
    """Every operand after one execution on random ones."""
    y = conv.Tensor("f32", conv.output_shape(X.shape, W.shape, window))
    problem = conv.Problem(X, W, y, window, **parts)
    torch.manual_seed(1)
    operands = {
        name: torch.randn(tensor.shape, device="cuda")
        for name, _, tensor in conv.operands_of(problem)
    }
    plan = conv.Plan(problem)
    workspace = torch.empty(plan.workspace_size(), dtype=torch.uint8, device="cuda")
    plan.execute(**operands, workspace=workspace, scalars=scalars)
    return SimpleNamespace(**{name: value.cpu().double() for name, value in operands.items()})


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-4)


def affine(x, a, b):
    return x * a[..., None, None] + b[..., None, None]


@pytest.mark.parametrize("padding", ["zeros", "reflect", "replicate", "circular"])
def test_the_prologue_then_upsampling_then_padding(padding):
    got = run(
        conv.Window(pad_low=2, padding=padding, upsample=2),
        conv.Scalars(prologue_coefficient=0.25),
        prologue=conv.Prologue(a=True, b=True, per="image", activation="leaky_relu"),
    )
    source = F.interpolate(F.leaky_relu(affine(got.x, got.a, got.b), 0.25), scale_factor=2)
    padded = F.pad(source, [2] * 4, "constant" if padding == "zeros" else padding)
    assert_close(got.y, F.conv2d(padded, got.w))


def test_a_residual_after_the_activation():
    residual = conv.Tensor("f32", (2, 12, 3, 4))
    epilogue = conv.Epilogue(residual=residual, activation="silu", residual_after_activation=True)
    got = run(conv.Window(), epilogue=epilogue)
    assert_close(got.y, F.silu(F.conv2d(got.x, got.w)) + got.residual)


def test_the_next_a_and_b_are_a_group_norm():
    statistics = conv.Statistics("image", norm_groups=3, affine=True)
    got = run(conv.Window(), conv.Scalars(epsilon=0.5), statistics=statistics)
    assert_close((got.variance, got.mean), torch.var_mean(got.y, (2, 3), correction=0))
    expected = F.group_norm(got.y, 3, got.norm_weight, got.norm_bias, 0.5)
    assert_close(affine(got.y, got.next_a, got.next_b), expected)


def test_a_norms_backward_and_a_derivative():
    got = run(
        conv.Window(),
        conv.Scalars(derivative_coefficient=0.25),
        pass_="dgrad",
        derivative=conv.Derivative("leaky_relu", a_and_b=True, per="image", bias_gradient=True),
        norm_backward=conv.NormBackward(),
    )
    centred = got.source_raw - got.source_mean[:, None, None]
    rest = affine(centred, got.source_q, got.source_r)
    assert_close(got.raw_gradient, affine(got.y, got.source_p, 0 * got.source_r) + rest)
    slope = torch.where(affine(got.raw, got.raw_a, got.raw_b) > 0, 1, 0.25)
    assert_close(got.x, F.conv_transpose2d(got.raw_gradient, got.w) * slope)
    assert_close(got.bias_gradient, got.x.sum((0, 2, 3)))


@pytest.mark.parametrize(
    ("norm", "function"),
    [
        ("rms", lambda v: F.rms_norm(v, [12], eps=0.5)),
        ("layer", lambda v: F.layer_norm(v, [12], eps=0.5)),
        ("l2", lambda v: F.normalize(v, dim=-1, eps=0.5)),
    ],
)
def test_the_channel_norms(norm, function):
    channel_norm = conv.ChannelNorm(norm, weight=True, bias=True, activation="silu")
    got = run(conv.Window(), conv.Scalars(epsilon=0.5), channel_norm=channel_norm)
    assert_close(got.y, F.conv2d(got.x, got.w))
    normal = function(got.y.movedim(1, -1)).movedim(-1, 1)
    expected = F.silu(affine(normal, got.channel_norm_weight, got.channel_norm_bias))
    assert_close(got.normalized, expected)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_8_bit_tensors_with_their_scales(dtype):
    torch.manual_seed(1)
    x, w = (torch.randint(-2, 3, tensor.shape).float() for tensor in (X, W))
    filter_scale = 2.0 ** torch.randint(-2, 2, (12,))
    exact = F.conv2d(x, w) * 0.5 * filter_scale[:, None, None]
    divided = (exact * 4).clamp(-128, 127).round() if dtype == torch.int8 else exact * 4
    tensors = {"x": x.to(dtype), "w": w.to(dtype), "y": torch.zeros(exact.shape).to(dtype)}
    tensors = {name: value.cuda() for name, value in tensors.items()}
    problem = conv.Problem(
        **{name: conv.Tensor.of(value) for name, value in tensors.items()},
        quantization=conv.Quantization(source_scale=True, filter_scale="channel", amax=True),
    )
    plan, amax = conv.Plan(problem), torch.empty((), device="cuda")
    plan.execute(
        **tensors,
        source_scale=torch.tensor(0.5, device="cuda"),
        filter_scale=filter_scale.cuda(),
        amax=amax,
        workspace=torch.empty(plan.workspace_size(), dtype=torch.uint8, device="cuda"),
        scalars=conv.Scalars(output_scale=0.25),
    )
    assert torch.equal(tensors["y"].cpu().float(), divided.to(dtype).float())
    assert amax.item() == exact.abs().max().item()
