"""A model's first compile starts those of its other layers, and nothing else shows of it."""

import copy
import functools
import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import kiln.torch as kt
from kiln import conv
from kiln.torch import _plans, _precompile, _running


class Net(nn.Module):
    """Calls between(self, x) between its second and third layers."""

    def __init__(self, between=lambda _, x: x):
        super().__init__()
        self.head = nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3), nn.Conv1d(3, 4, 2))
        self.tail, self.between = nn.ConvTranspose1d(4, 2, 2), between
        self.notes = SimpleNamespace(calls=0)

    def forward(self, x, log=None):
        self.notes.calls += 1
        if log is not None:
            log.append(x)
        return self.tail(self.between(self, self.head(x)))


@pytest.fixture
def x(device):
    return torch.randn(2, 2, 6, dtype=torch.float64, device=device)


@pytest.fixture
def started(monkeypatch):
    """The plans sent to compile in the background, in a process where every new plan compiles."""
    plans, counter = [], itertools.count()
    monkeypatch.setattr(conv, "compile_async", lambda some, **_: plans.extend(some))
    monkeypatch.setattr(_plans, "compiles", lambda _: next(counter))
    monkeypatch.setattr(_running, "_entries", {})
    monkeypatch.setattr(_plans, "_layers", {})
    return plans


def observe(model, x, run=lambda model, x, log: model(x, log=log)):
    """All that a user could see of one training step."""
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(1)
    log, hooked = [], []
    model.register_forward_pre_hook(lambda *_: hooked.append(1))
    model.tail.register_forward_hook(lambda *_: hooked.append(2))
    model.tail.weight.register_hook(lambda _: hooked.append(3))
    with nn.modules.module.register_module_forward_hook(lambda *_: hooked.append(4)):
        y = run(model, x, log)
    y.square().sum().backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    draws = torch.rand(1), torch.rand(1, device=x.device), random.random(), np.random.rand()
    return y, gradients, model.state_dict(), model.notes.calls, log, hooked, draws


def assert_unnoticed(stock, x, *run):
    ours = kt.accelerate(copy.deepcopy(stock.to(x)))
    assert_close(observe(ours, x, *run), observe(stock, x, *run))


@pytest.mark.parametrize(
    ("training", "mode", "count"),
    [(True, torch.enable_grad, 8), (False, torch.enable_grad, 3), (False, torch.inference_mode, 3)],
)
def test_the_plans_found_are_those_that_run(x, started, monkeypatch, training, mode, count):
    asked, plan_for = [], _plans.plan_for
    monkeypatch.setattr(_plans, "plan_for", lambda task: asked.append(task) or plan_for(task))
    model = kt.accelerate(Net().to(x).train(training))
    with mode():
        y = model(x)
    if training:
        y.sum().backward()
    assert len(started) == count
    assert sorted(asked.count(task) for task in set(asked)) == [2] * count


@pytest.mark.usefixtures("in_bf16")
def test_the_plans_found_under_autocast_are_those_that_run(device, started, monkeypatch):
    asked, plan_for = [], _plans.plan_for
    monkeypatch.setattr(_plans, "plan_for", lambda task: asked.append(task) or plan_for(task))
    model = nn.Sequential(nn.Conv2d(2, 8, 1), nn.Conv2d(8, 4, 2))
    model = kt.accelerate(model.to(device, memory_format=torch.channels_last))
    model(torch.randn(2, 4, 4, 2, device=device).movedim(-1, 1)).sum().backward()
    assert len(started) == 7
    assert [asked.count(task) for task in set(asked)] == [2] * 7


def test_no_copy_runs_without_cause(x, started, monkeypatch):
    monkeypatch.setattr(_precompile, "dry_run", lambda *_: started.append("a run"))
    kt.accelerate(kt.accelerate(Net().to(x)), precompile=False)(x)
    monkeypatch.setattr(_plans, "compiles", lambda _: 0)  # a warm cache
    kt.accelerate(Net().to(x))(x[:1])
    assert not started


@functools.cache
def ramp(size, device):
    values = torch.arange(size, device=device)
    values[0] = 7
    return values


def randomly(_, x):
    return torch.dropout(x, 0.5, True) * torch.rand(1).item() * random.random() * np.random.rand()


@pytest.mark.parametrize("between", [randomly, lambda _, x: x + ramp(x.shape[-1], x.device)])
def test_random_numbers_and_global_caches_are_unharmed(x, started, between):
    assert_unnoticed(Net(between), x)
    assert len(started) == 8


def test_inside_a_checkpoint(x, started):
    assert_unnoticed(Net(), x, lambda model, x, _: checkpoint(model, x, use_reentrant=False))
    assert len(started) == 8


STEPS = torch.zeros(())


def count_globally(_, x):
    STEPS.add_(1)
    return x


@pytest.mark.parametrize(
    "between",
    [lambda _, x: x if x.sum() > 0 else -x, lambda _, x: x * bool(x.data_ptr()), count_globally],
    ids=["branch", "address", "global"],
)
def test_a_model_that_needs_its_data_is_followed_as_far_as_can_be(x, started, between):
    STEPS.zero_()
    assert_unnoticed(Net(between), x)
    assert len(started) == 2
    assert STEPS.item() == (2 if between is count_globally else 0)


def test_a_model_that_cant_be_copied_apart(x, started):
    stock = Net().to(x)
    for spoil in (
        lambda model: setattr(model, "between", lambda _, x: model.notes and x),
        lambda model: setattr(model, "batches", (batch for batch in ())),
    ):
        ours = kt.accelerate(copy.deepcopy(stock))
        spoil(ours)
        _running._entries.clear()
        assert_close(observe(ours, x), observe(copy.deepcopy(stock), x))
    assert not started


def test_a_copy_never_communicates(x, started):
    def summed(_, x):
        dist.all_reduce(torch.ones(1))
        return x

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        kt.accelerate(nn.parallel.DistributedDataParallel(Net().to(x)))(x).sum().backward()
        assert len(started) == 8
        with pytest.raises(RuntimeError, match="outside the model"):
            kt.precompile(kt.accelerate(Net(summed).to(x)), x)
    finally:
        dist.destroy_process_group()
