"""torch.compile(backend="kiln"). A kernel of Inductor's takes seconds to build for a CPU, so the
tests that need one need a GPU. What is fused is tested with the rewrites."""

import copy

import pytest
import torch
import torch.nn.functional as F
from rig import DEVICE, compiles, counting, in_new_process, integers, kt
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import run_and_get_code
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("fresh_compiler")
needs_gpu = pytest.mark.usefixtures("gpu")


def has_kernels_of_its_own(code):
    return "async_compile.triton" in code or "async_compile.cpp" in code


def plans():
    return [row for row in kt.report().rows if row.input != "any"]


class Stage(nn.Module):
    """Two chunks of one result meet the next, which has read one as its input and its residual."""

    def __init__(self):
        super().__init__()
        self.enter, self.step = nn.Conv2d(8, 16, 1), nn.Conv2d(8, 8, 1)
        self.leave = nn.Conv2d(24, 8, 1)
        for parameter in self.parameters():
            parameter.data = integers(*parameter.shape).sign()

    def forward(self, x):
        parts = list(self.enter(x).relu().chunk(2, 1))
        parts.append(parts[-1] + self.step(parts[-1]))
        return self.leave(torch.cat(parts, 1))


@torch.no_grad()
def test_layers_write_into_a_concatenation_at_any_size():
    model, x = Stage(), integers(2, 8, 3, 4)
    compiled = torch.compile(model, backend="kiln", fullgraph=True, dynamic=True)
    with counting() as calls:
        y, (code,) = run_and_get_code(compiled, x)
    assert (calls.kiln, calls.pytorch) == (3, 0)
    assert_close(y, model(x), check_stride=True)
    assert not has_kernels_of_its_own(code)

    model.step.weight.neg_()
    x, before = integers(3, 8, 5, 2), compiles()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(compiled(x), model(x))
    assert compiles() == before


class Norms(nn.Module):
    """Layers with further results: unread ones, and one that goes into a concatenation."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv1d(4, 4, 1) for _ in range(4))
        self.norm = nn.GroupNorm(2, 4)

    def forward(self, x):
        a, b, c, d = self.layers
        raw = b(self.norm(a(x)).relu())
        return d(torch.cat([c(raw), F.normalize(raw)], 2))


@config.patch(freezing=True)
@torch.no_grad()
def test_a_layers_further_results_reach_their_readers():
    model, x = Norms().to(DEVICE), torch.randn(1, 5, 4, device=DEVICE).mT
    model.layers[3].register_forward_hook(lambda *hooked: hooked[2].mT.contiguous())
    compiled = torch.compile(model, backend="kiln")
    known = len(plans())
    y, (code,) = run_and_get_code(compiled, x)
    # What was compiled ahead is what ran.
    assert [row.kiln_calls for row in plans()[known:]] == [1] * 4
    assert_close(y, model(x), check_stride=True)
    assert not has_kernels_of_its_own(code)


@torch.no_grad()
def test_a_result_overwrites_a_residual_that_is_done_with():
    def blocks(x, w):
        first = F.conv2d(x, w).relu() + x
        kept = F.conv2d(x, w).relu() + first
        last = F.conv2d(x, w).relu() + kept
        return kept, last

    x, w = integers(1, 8, 2, 3), integers(8, 8, 1, 1)
    expected, original = blocks(x, w), x.clone()
    ours, (code,) = run_and_get_code(torch.compile(blocks, backend="kiln"), x, w)
    assert_close((ours, x), (expected, original))
    assert code.count(f"= empty_strided_{DEVICE}(") == 2


class Counted(CustomGraphPass):
    calls = 0

    def __call__(self, graph):
        self.calls += 1

    def uuid(self):
        return "counted"


@torch.no_grad()
def test_a_cached_graph_announces_its_layers(monkeypatch):
    from kiln.torch._compile import lowering

    x, w, theirs = integers(1, 8, 2, 3), integers(8, 8, 1, 1), Counted()
    announced, announce = [], lowering.announce
    monkeypatch.setattr(lowering, "announce", lambda *a: announced.append(announce(*a) or a))
    options, notes = {"joint_custom_pre_pass": theirs}, len(kt.report().fusions)
    counters.clear()
    for _ in range(2):
        torch.compiler.reset()
        torch._inductor.codecache.PyCodeCache.cache_clear()
        compiled = torch.compile(lambda x: F.conv2d(x, w).relu(), backend="kiln", options=options)
        assert_close(compiled(x), F.conv2d(x, w).relu())
    assert (counters["aot_autograd"]["autograd_cache_hit"], theirs.calls) == (1, 1)
    assert announced[0] == announced[1] and len(announced[0][0]) == 1
    assert ["relu" in fusion.fused.lower() for fusion in kt.report().fusions[notes:]] == [True] * 2


@torch.no_grad()
def test_a_layer_that_kiln_may_not_take_stays_with_pytorch():
    x, w = integers(1, 8, 2, 3, dtype=torch.float32), integers(8, 8, 2, 2, dtype=torch.float32)
    with torch.backends.cudnn.flags(enabled=False), counting() as calls:
        assert_close(torch.compile(F.conv2d, backend="kiln")(x, w), F.conv2d(x, w))
    assert calls.kiln == 0
    assert "cudnn.enabled is False" in kt.report().fusions[-1].why


def gradients(model, x):
    y = model(x)
    return y, torch.autograd.grad(y, [x, *model.parameters()], y.detach().sign())


def test_training_runs_on_kiln():
    model = nn.Sequential(
        nn.Conv2d(8, 8, 2, 2, bias=False), nn.ConvTranspose2d(8, 8, 2, bias=False)
    )
    for layer in model:
        layer.weight.data = integers(8, 8, 2, 2, dtype=torch.float32)
    x = integers(2, 8, 5, 4, dtype=torch.float32).requires_grad_()
    with counting() as calls:
        ours = gradients(torch.compile(model, backend="kiln"), x)
    assert (calls.kiln, calls.pytorch) == (6, 0)
    assert_close(ours, gradients(model, x), check_stride=True)


def test_options_are_checked_as_by_inductor():
    with pytest.raises(Exception, match="Unexpected optimization option fuse_more"):
        torch.compile(torch.relu, backend="kiln", options={"fuse_more": True})(torch.ones(1))


class Mixed(nn.Module):
    """Channels-first, with much that Kiln doesn't know, and results whose strides show."""

    def __init__(self, conv):
        super().__init__()
        self.first, self.second = conv(8, 16, 3, padding=1), conv(32, 8, 1)
        self.norm, self.lone_norm = nn.GroupNorm(4, 16), nn.GroupNorm(2, 8)

    def forward(self, x):
        y = self.first(self.lone_norm(x).sin())
        z = self.second(torch.cat([F.silu(self.norm(y)), y], 1))
        flat = z.view(len(z), -1).cumsum(1)
        torch._dynamo.graph_break()
        z = self.first(z)
        return flat, z, z[:, 1:3], (z + 1).as_strided((2, 3), (5, 1))


def mixed(axes, size=4):
    model = Mixed(getattr(nn, f"Conv{axes}d")).to(DEVICE)
    return model, torch.randn(2, 8, *[size] * axes, device=DEVICE)


@needs_gpu
@pytest.mark.parametrize(("axes", "freezing"), [(1, False), (2, True), (3, False)])
@torch.no_grad()
def test_a_channels_first_model_keeps_its_strides(axes, freezing):
    model, x = mixed(axes)
    compiled = torch.compile(model, backend="kiln")
    for each in (x, mixed(axes, 5)[1]):
        with counting() as calls, config.patch(freezing=freezing):
            ours = compiled(each)
        assert calls.kiln == 3
        assert_close(ours, model(each), rtol=1e-4, atol=1e-4, check_stride=True)


@needs_gpu
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_channels_first_model_trains(dynamic):
    stock, x = mixed(2)
    model = copy.deepcopy(stock)
    with counting() as calls:
        for each in (stock, torch.compile(model, backend="kiln", dynamic=dynamic)):
            sum(result.square().mean() for result in each(x)).backward()
    assert calls.kiln == 9
    grads = ([parameter.grad for parameter in each.parameters()] for each in (model, stock))
    assert_close(*grads, rtol=1e-3, atol=1e-4, check_stride=True)


@needs_gpu
@torch.no_grad()
def test_cuda_graphs():
    model = Stage()
    compiled = torch.compile(model, backend="kiln", mode="reduce-overhead")
    with counting() as calls:
        for _ in range(5):
            x = integers(2, 8, 3, 4)
            assert_close(compiled(x), model(x))
    assert calls.kiln == 2 * 3  # the warm-up and the capture


@needs_gpu
@torch.no_grad()
def test_a_concatenation_of_parts_from_two_cuda_graphs():
    def layers(x, w, v):
        first = F.conv2d(x, w)
        second = F.conv2d(first.cpu().to(DEVICE), w)
        return F.conv2d(torch.cat([first, second], 1), v)

    compiled = torch.compile(layers, backend="kiln", mode="reduce-overhead")
    w, v = integers(8, 8, 1, 1).sign(), integers(8, 16, 1, 1).sign()
    for _ in range(4):
        x = integers(2, 8, 3, 4).sign()
        assert_close(compiled(x, w, v), layers(x, w, v))


def run_stage():
    with torch.no_grad(), config.patch({"cpp.vec_isa_ok": True}):
        torch.compile(Stage(), backend="kiln")(integers(2, 8, 3, 4))
    kt.wait()
    return compiles(), len(kt.report().fusions)


@needs_gpu
def test_a_pack_serves_a_compiled_model(tmp_path):
    run_stage()
    kt.export_pack(tmp_path / "pack")
    settings = {"KILN_PACK_PATH": tmp_path / "pack", "KILN_CACHE_DIR": tmp_path / "cache"}
    assert in_new_process(run_stage, KILN_JIT=0, **settings)[0] == [0, 3]
