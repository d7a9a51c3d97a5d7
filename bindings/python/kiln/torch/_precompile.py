"""Finds a model's convolutions without running them, and compiles them together."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

import kiln
from kiln import conv
from kiln.torch import _plans


def _find_problems(model: nn.Module, args: object, kwargs: object) -> _plans.Recorded:
    mode = FakeTensorMode(allow_non_fake_inputs=True, static_shapes=True)
    # The mode remembers results, and would then not ask the operator.
    mode.cache_enabled = False
    state = dict(itertools.chain(model.named_parameters(), model.named_buffers()))
    fakes = tree_map_only(Tensor, mode.from_tensor, (state, args, kwargs))
    with mode, _plans.recording() as problems, torch.autograd.set_multithreading_enabled(False):
        results = torch.func.functional_call(model, *fakes)
        outputs, inputs = (
            [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.requires_grad]
            for tree in (results, fakes)
        )
        if outputs and inputs:
            seeds = [torch.ones_like(output) for output in outputs]
            torch.autograd.grad(outputs, inputs, seeds, allow_unused=True)
    return problems


def precompile(model: nn.Module, *args: Any, **kwargs: Any) -> int:  # noqa: ANN401
    """Compiles in parallel what model(*args, **kwargs) will need, and returns how many plans.

    The model runs once on tensors with no data, in the current autocast and gradient modes.
    With gradients on, the backward pass is included.
    """
    problems = _find_problems(model, args, kwargs)
    for device in {device for _, _, device in problems}:
        with torch.cuda.device(device):
            plans = [_plans.make_plan(*key) for key in problems if key[2] == device]
            manager = kiln.default_manager(device)
            conv.preload(plans, manager=manager, stream=_plans.current_stream(device))
    return len(problems)
