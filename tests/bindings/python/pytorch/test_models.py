import copy
import pickle

import fused_resnet
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close

import kiln
import kiln.torch as kt
from kiln.torch import _running


class Doubled(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.fixture
def models(device):
    stock = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"),
        nn.BatchNorm2d(4),
        Doubled(4, 4, 1),
        nn.ConvTranspose2d(4, 2, 2, stride=2, bias=False),
    ).to(device, torch.float64)
    x = torch.randn(2, 2, 5, 5, dtype=torch.float64, device=device)
    return kt.accelerate(copy.deepcopy(stock)), stock, x


@pytest.fixture
def passes(monkeypatch):
    seen, run = [], _running.run
    monkeypatch.setattr(
        _running, "run", lambda step, tensors: seen.append(step) or run(step, tensors)
    )
    return seen


def assert_same_step(ours, stock, x):
    outputs = ours(x), stock(x)
    assert_close(*outputs)
    for output in outputs:
        output.square().sum().backward()
    assert_close([p.grad for p in ours.parameters()], [p.grad for p in stock.parameters()])


def test_accelerate_keeps_parameters_hooks_and_keys(models, passes):
    _, stock, x = models
    ours, hooked = copy.deepcopy(stock), []
    ours[0].register_forward_hook(lambda *_: hooked.append(True))
    parameters = [id(parameter) for parameter in ours.parameters()]
    assert kt.accelerate(kt.accelerate(ours)) is ours
    assert [id(parameter) for parameter in ours.parameters()] == parameters
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert_same_step(ours, stock, x)
    assert (hooked, len(passes)) == ([True], 3 + 5)


def test_copies_stay_on_kiln(models, passes):
    ours, stock, x = models
    for other in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_close(other(x), stock(x))
    assert len(passes) == 6


def test_parametrized_and_lazy_modules(device, passes):
    x = torch.randn(1, 2, 6, dtype=torch.float64, device=device)
    normed = kt.accelerate(parametrizations.weight_norm(nn.Conv1d(2, 2, 3).to(x)))
    expected = torch.conv1d(x, normed.weight, normed.bias)
    assert_close(normed(x), expected)
    assert_close(parametrize.remove_parametrizations(normed, "weight")(x), expected)
    lazy = kt.accelerate(nn.LazyConv1d(2, 3, dtype=x.dtype, device=device))
    assert_close(lazy(x), lazy(x))
    assert len(passes) == 4


def test_a_parametrized_module_leaves_its_copies_behind(device, passes):
    x = torch.randn(1, 2, 6, dtype=torch.float64, device=device)
    stock = parametrizations.weight_norm(nn.Conv1d(2, 2, 3).to(x))
    assert_close(kt.accelerate(copy.deepcopy(stock))(x), stock(x))
    assert len(passes) == 1


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit.trace")
def test_export_and_trace(models):
    ours, stock, x = models
    for other in (torch.export.export(ours, (x,)).module(), torch.jit.trace(ours, x)):
        assert_close(other(x), stock(x))


def test_compile_with_a_full_graph(models, device):
    ours, stock, x = models
    assert_same_step(torch.compile(ours, fullgraph=True, backend="aot_eager"), stock, x)


@pytest.mark.usefixtures("gpu")
def test_compile_with_inductor():
    x, w = torch.randn(2, 4, 6, 6).cuda().double(), torch.randn(4, 4, 3, 3).cuda().double()
    compiled = torch.compile(lambda x, w: kt.conv(x, w, padding="same"), fullgraph=True)
    assert_close(compiled(x, w), torch.conv2d(x, w, padding="same"))


def test_compile_with_dynamic_sizes(device):
    def layers(x, w):
        return kt.conv_transpose(kt.conv(x, w, stride=2, activation="relu"), w, stride=2)

    compiled = torch.compile(layers, fullgraph=True, dynamic=True, backend="aot_eager")
    w = torch.randn(3, 2, 3, dtype=torch.float64, device=device, requires_grad=True)
    for size in (9, 12):
        x = torch.randn(2, 2, size, dtype=torch.float64, device=device)
        outputs = compiled(x, w), layers(x, w)
        assert_close(*outputs)
        assert_close(*(torch.autograd.grad(y.sum(), w) for y in outputs))


def test_precompile_leaves_nothing_to_compile_and_changes_nothing(models, passes):
    ours, stock, _ = models
    x = torch.randn(3, 2, 4, 4).to(stock[0].weight)
    assert kt.precompile(ours, x) == 3 + 5
    assert_close(ours.state_dict(), stock.state_dict())
    assert not passes
    assert all(parameter.grad is None for parameter in ours.parameters())
    compiles = kiln.default_manager().statistics().compiles
    assert_same_step(ours, stock, x)
    assert kiln.default_manager().statistics().compiles == compiles


def test_a_fused_block(device):
    block = nn.Module()
    block.conv1, block.conv2 = nn.Conv2d(2, 4, 3, 2, 1), nn.Conv2d(4, 4, 3, 1, 1)
    block.bn1, block.bn2 = nn.BatchNorm2d(4), nn.BatchNorm2d(4)
    block.downsample = nn.Sequential(nn.Conv2d(2, 4, 1, 2), nn.BatchNorm2d(4))
    for statistic in block.to(device, torch.float64).eval().buffers():
        statistic.add_(torch.randint_like(statistic, 3))
    x = torch.randn(1, 2, 6, 6, dtype=torch.float64, device=device)
    body = block.bn2(block.conv2(block.bn1(block.conv1(x)).relu()))
    assert_close(fused_resnet.FusedBlock(block)(x), (body + block.downsample(x)).relu())
