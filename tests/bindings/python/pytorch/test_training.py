"""What the backend fuses in a graph with gradients, and that the graph still computes the same.

The rewritten graphs are interpreted in plain PyTorch. Those that go through Inductor need a GPU.
"""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from plain_training import rewritten
from rig import DEVICE, counting
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from kiln.torch._compile.nodes import operation

C = 4
SUMS = "norm's sums"
needs_gpu = pytest.mark.usefixtures("gpu")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with torch.backends.cudnn.flags(True, allow_tf32=False):
        yield


def conv(axes=2, c=C, k=C, bias=False, **options):
    return getattr(nn, f"Conv{axes}d")(c, k, 3, padding=1, bias=bias, **options)


def randomised(model):
    """A norm's first weights would hide their own mistakes."""
    for vector in model.parameters():
        if vector.dim() == 1:
            vector.data.uniform_(0.5, 1.5)
    return model.to(DEVICE)


def state_after(model, call, batches, dtype=None):
    """The gradients add up over the batches."""
    results = []
    for batch in batches:
        x = batch.clone().requires_grad_()
        with torch.autocast(DEVICE, dtype, enabled=dtype is not None):
            y = call(x)
        y.float().sin().sum().backward()
        results += [y.detach(), x.grad]
    gradients = {name: each.grad for name, each in model.named_parameters()}
    return results, gradients, dict(model.named_buffers())


def same_as_eager(model, call, *shapes):
    stock = copy.deepcopy(model)
    batches = [torch.randn(shape, device=DEVICE) for shape in shapes or [(2, C, 5, 3)] * 2]
    ours, theirs = state_after(model, call, batches), state_after(stock, stock, batches)
    assert_close(ours, theirs, rtol=1e-3, atol=2e-4)
    assert_close(ours[1], theirs[1], rtol=1e-3, atol=2e-4, check_stride=True)


def checked(model, *shapes, dynamic=False):
    result = rewritten(randomised(model), dynamic)
    same_as_eager(model, result.call, *shapes)
    return result


def fused(result, kind):
    """In the order of the forward pass."""
    parts = [note.fused for note in result.notes if note.layer.endswith(kind)]
    return parts if kind == "forward" else parts[::-1]


def count(graph, name):
    """Of the operations that read a whole image."""
    nodes = (node for node in graph.nodes if operation(node) == name)
    return sum(node.args[0].meta["val"].dim() > 2 for node in nodes)


def saved_images(result):
    inputs = result.graphs[1].find_nodes(op="placeholder")
    values = [node.meta["val"] for node in inputs if not node.name.startswith("tangents")]
    return sum(getattr(value, "shape", None) == (2, C, 5, 3) for value in values)


class Block(nn.Module):
    def __init__(self, projects=False):
        super().__init__()
        unit = lambda: [conv(), nn.BatchNorm2d(C)]  # noqa: E731
        self.body = nn.Sequential(*unit(), nn.ReLU(inplace=True), *unit())
        self.skip = nn.Sequential(*unit() if projects else ())

    def forward(self, x):
        y = self.body(x)
        y += self.skip(x)
        return y.relu_()


def test_residual_blocks_with_batch_norms():
    result = checked(nn.Sequential(Block(projects=True), Block(), conv()))
    assert fused(result, "forward") == ["statistics"] * 5 + [""]
    relu = f"derivative(relu), {SUMS}"
    assert fused(result, "data gradient") == ["residual", relu, "", f"residual, {relu}", relu, relu]
    forward, backward = result.graphs
    # One of the two norms that share a gradient takes a sum of its own.
    assert (count(forward, "var_mean"), count(backward, "sum")) == (0, 1)
    (together,) = (node for node in forward.nodes if operation(node) == "_foreach_copy")
    assert len(together.args[0]) == 5 * 2  # but not num_batches_tracked
    assert saved_images(result) == 1 + 5 + 4  # the input, and the raw and activated results


class UNet(nn.Module):
    def __init__(self, axes, **options):
        super().__init__()
        norm = getattr(nn, f"InstanceNorm{axes}d")

        def unit(c=C, **window):
            layer = conv(axes, c, bias=True, **window)
            return nn.Sequential(layer, norm(C, **options), nn.LeakyReLU(inplace=True))

        self.first, self.down, self.up, self.head = unit(), unit(stride=2), unit(2 * C), conv(axes)
        self.grow = getattr(nn, f"ConvTranspose{axes}d")(C, C, 3, 2, 1, output_padding=1)

    def forward(self, x):
        skip = self.first(x)
        return self.head(self.up(torch.cat([self.grow(self.down(skip)), skip], 1)))


@pytest.mark.parametrize(("axes", "option"), [(3, "affine"), (1, "track_running_stats")])
def test_a_channels_first_model_with_instance_norms(axes, option):
    result = checked(UNet(axes, **{option: True}), (2, C, *[6] * axes))
    normed, leaky = "bias, statistics", f"derivative(leaky_relu), {SUMS}, bias sum"
    assert fused(result, "forward") == [normed, normed, "bias", normed, ""]
    assert fused(result, "data gradient") == ["", f"residual, {leaky}", leaky, "bias sum", leaky]
    forward, backward = result.graphs
    assert count(backward, "sum") == 0
    if axes == 3:  # the layout changes for the filters and the two ends, in each direction
        assert (count(forward, "clone"), count(backward, "clone")) == (7, 7)


def test_sizes_that_vary():
    units = conv(1), nn.InstanceNorm1d(C, affine=True, track_running_stats=True), nn.ReLU(), conv(1)
    result = checked(nn.Sequential(*units), (2, C, 5), (3, C, 7), dynamic=True)
    assert fused(result, "data gradient") == ["", f"derivative(relu), {SUMS}"]


def test_each_activation_after_a_norm():
    names = "silu", "gelu", "clipped_relu", "elu", "sigmoid", "tanh"
    kinds = nn.SiLU(True), nn.GELU(), nn.ReLU6(), nn.ELU(0.5, True), nn.Sigmoid(), nn.Tanh()
    units = (
        nn.Sequential(conv(bias=True), nn.GroupNorm(2, C, 0.01, affine=i % 2 == 0), kind)
        for i, kind in enumerate((*kinds, nn.GELU("tanh")))
    )
    result = checked(nn.Sequential(*units, conv()))
    expected = [f"derivative({name}), {SUMS}, bias sum" for name in names]
    assert fused(result, "data gradient") == ["", *expected, ""]
    assert result.notes[8].why == "left to Inductor: gelu_backward"


def test_activations_without_a_norm():
    kinds = nn.ReLU(), nn.LeakyReLU(0.2), nn.Hardtanh(0, 1), nn.SiLU(), nn.LeakyReLU(-1.0)
    result = checked(nn.Sequential(*(nn.Sequential(conv(bias=True), k) for k in kinds), conv()))
    names = "relu", "leaky_relu", "clipped_relu"
    assert fused(result, "forward") == [*(f"bias, {name}" for name in names), "bias", "bias", ""]
    expected = [f"derivative({name}), bias sum" for name in (*names, "silu")]
    assert fused(result, "data gradient") == ["", *expected, ""]


def test_a_top_that_16_bits_round_is_left_to_inductor():
    result = checked(nn.Sequential(conv(), nn.Hardtanh(0, 0.7), conv()))
    assert [note.fused for note in result.notes] == [""] * 6


class Around(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.conv, self.norm = function, conv(), nn.BatchNorm2d(C)

    def forward(self, x):
        return self.function(self, x)


@pytest.mark.parametrize("dtype", [torch.int8, torch.bool, torch.float8_e4m3fn])
def test_a_conversion_and_back_still_rounds(dtype):
    def quantised(model, x):
        y = model.conv(x).relu()
        return y * model.norm(y.detach().to(dtype).float())

    checked(Around(quantised))


def test_strides_before_the_first_layer():
    def strided(model, x):
        y = x.sin().mT.contiguous().cos()
        return model.conv(y) + y.as_strided(y.shape, (60, 15, 1, 3))

    checked(Around(strided))


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Sequential(conv(), nn.BatchNorm2d(C), nn.ReLU()).requires_grad_(False)
        self.evaluated = nn.Sequential(conv(bias=True), nn.BatchNorm2d(C).eval(), nn.SiLU())
        self.untracked = nn.BatchNorm2d(C, affine=False, track_running_stats=False)
        self.first, self.second, self.last = conv(), conv(), conv(groups=2)
        self.weight = nn.Parameter(torch.ones(C))

    def forward(self, x):
        y = self.first(self.untracked(self.evaluated(self.frozen(x))))
        y = F.silu(F.group_norm(y, 1, self.weight + 1) + x)
        y, mean, _ = torch.native_batch_norm(self.second(y), None, None, None, None, True, 0, 0.1)
        return self.last(y.relu()) + mean.detach().sum()


def test_norms_that_are_frozen_evaluated_or_unusual():
    result = checked(Unusual())
    assert fused(result, "forward") == ["statistics", "bias", "", "", ""]
    relu = f"derivative(relu), {SUMS}"
    assert fused(result, "data gradient") == ["residual", relu, SUMS, "", ""]
    assert "the layer has groups" in result.notes[5].why


class Pools(nn.Module):
    """All but the last two can be restated."""

    def __init__(self):
        super().__init__()
        self.conv = conv()
        windows = (3, 2, 1), (2,), ((3, 2), (1, 3), (1, 0)), (1, 2), (3, 2, 0, 1, False, True)
        windows += (3, 4), (3, 2, 1, 2)
        self.pools = nn.ModuleList(nn.MaxPool2d(*window) for window in windows)

    def forward(self, x):
        y = self.conv(x)
        return torch.cat([pool(y).flatten() for pool in self.pools])


def test_max_pooling():
    result = checked(Pools(), (2, C, 8, 6))
    # Newer versions have a form of their own for all of them.
    assert count(result.graphs[1], "max_pool2d_with_indices_backward") in (0, 2)


def test_a_pooling_window_that_is_larger_than_the_image():
    checked(nn.Sequential(conv(), nn.MaxPool2d((5, 1), 1, (2, 0))), (2, C, 1, 4))


def test_an_activation_that_no_convolution_reads_is_not_saved():
    pool = nn.MaxPool2d((1, 3))
    result = checked(nn.Sequential(conv(), nn.BatchNorm2d(C), nn.ReLU(), pool, conv()))
    assert saved_images(result) == 2


def test_a_cumulative_average():
    class Averaged(Block):
        def forward(self, x):
            first, norm, relu, second, _ = self.body
            norm.momentum = None
            return second(relu(norm(first(x))))

    assert fused(checked(Averaged()), "forward")


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def test_a_checkpoint_saves_only_its_input():
    unit = lambda: [conv(), nn.GroupNorm(2, C), nn.SiLU()]  # noqa: E731
    result = checked(Checkpointed(*unit(), *unit()))
    assert fused(result, "forward") == ["statistics"] * 2
    assert saved_images(result) == 1


def distances(ours, exact):
    return torch.stack([(ours[name] - each).norm() / each.norm() for name, each in exact.items()])


def as_accurate_as_autocast(model, call, shape):
    exact, stock = copy.deepcopy(model), copy.deepcopy(model)
    batches = [torch.randn(shape, device=DEVICE)]
    ours = state_after(model, call, batches, torch.bfloat16)[1]
    theirs = state_after(stock, stock, batches, torch.bfloat16)[1]
    exact = state_after(exact, exact, batches)[1]
    assert distances(ours, exact).mean() < 1.5 * distances(theirs, exact).mean()


def test_autocast_gives_gradients_in_f32_that_are_as_accurate():
    model = randomised(nn.Sequential(Block(), conv(), nn.GroupNorm(2, C), nn.SiLU(), conv()))
    result = rewritten(model)
    as_accurate_as_autocast(model, result.call, (8, C, 9, 9))
    assert fused(result, "filter gradient") == ["f32 result"] * 4
    assert fused(result, "forward") == ["statistics"] * 3 + [""]
    assert fused(result, "data gradient")[-1] == f"derivative(silu), {SUMS}"


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = conv(c=8, k=8, groups=8)
        self.mlp = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8))

    def forward(self, x):
        return x + self.mlp(self.conv(x).movedim(1, -1).contiguous()).movedim(-1, 1)


@pytest.mark.usefixtures("sums_in_f32")
def test_a_linear_layers_data_gradient_takes_a_derivative():
    result = rewritten(model := randomised(Mixer()))
    as_accurate_as_autocast(model, result.call, (8, 8, 9, 7))
    assert fused(result, "data gradient")[0] == "derivative(gelu), bias sum"
    products = [node for node in result.graphs[1].nodes if operation(node) == "mm"]
    assert len(products) == 3
    (casts,) = (node for node in result.graphs[0].nodes if operation(node) == "_foreach_copy")
    assert len(casts.args[1]) == 5  # the convolution reads its bias in f32


def overflows(model, call):
    """Whether GradScaler skips a step, for a scale that f16 can hold and one that it can't."""
    skipped = []
    for scale in (1.0, 2.0**20):
        scaler = torch.amp.GradScaler(DEVICE, scale)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16):
            y = call(torch.randn(2, C, 5, 3, device=DEVICE))
        scaler.scale(y.float().square().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        skipped.append(scaler.get_scale() < scale)
    return skipped


def test_an_overflow_shows():
    model = randomised(nn.Sequential(Block(), conv()))
    model[1].requires_grad_(False)  # so that it must show through the fused derivative
    assert overflows(model, rewritten(model).call) == [False, True]


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("wrap", [nn.parallel.DistributedDataParallel, fully_shard])
def test_distributed_models(wrap):
    stock = randomised(nn.Sequential(Block(), conv()))
    model, batches = copy.deepcopy(stock), [torch.randn(2, C, 5, 3, device=DEVICE)] * 2
    result = rewritten(model[0])
    model[0] = result.call
    wrapped = wrap(model)
    for each, call in ((model, wrapped), (stock, stock)):
        state_after(each, call, batches)
    ours, theirs = ([p.grad for p in each.parameters()] for each in (model, stock))
    ours = [each.full_tensor() for each in ours] if wrap is fully_shard else ours
    assert_close(ours, theirs, rtol=1e-3, atol=2e-4)
    assert fused(result, "forward") == ["statistics"] * 2


@needs_gpu
@pytest.mark.parametrize("options", [{}, {"dynamic": True}, {"mode": "reduce-overhead"}])
def test_residual_blocks_through_inductor(options):
    model = randomised(nn.Sequential(Block(projects=True), Checkpointed(conv(), nn.SiLU()), conv()))
    stock, compiled = copy.deepcopy(model), torch.compile(model, backend="kiln", **options)
    for step in range(3):
        batches = [torch.randn(2, C, 5 + step * ("dynamic" in options), 3, device=DEVICE)]
        model.zero_grad(), stock.zero_grad()
        ours, theirs = state_after(model, compiled, batches), state_after(stock, stock, batches)
        assert_close(ours[1:], theirs[1:], rtol=1e-3, atol=2e-4, check_stride=True)


@needs_gpu
@pytest.mark.parametrize("axes", [1, 3])
def test_a_channels_first_model_through_inductor(axes):
    model = randomised(UNet(axes, affine=True))
    with counting() as calls:
        same_as_eager(model, torch.compile(model, backend="kiln"), (2, C, *[6] * axes))
    assert (calls.kiln, calls.pytorch) == (15, 0)


@needs_gpu
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_linear_layer_through_inductor(dynamic):
    model = randomised(Mixer())
    compiled = torch.compile(model, backend="kiln", dynamic=dynamic)
    with counting() as calls:
        as_accurate_as_autocast(model, compiled, (8, 8, 9, 7))
    assert calls.kiln == 4


@needs_gpu
def test_max_pooling_through_inductor():
    model = randomised(Pools())
    same_as_eager(model, torch.compile(model, backend="kiln"), (2, C, 8, 6))


@needs_gpu
def test_an_overflow_shows_through_inductor():
    model = randomised(nn.Sequential(Block(), conv().requires_grad_(False)))
    assert overflows(model, torch.compile(model, backend="kiln")) == [False, True]
