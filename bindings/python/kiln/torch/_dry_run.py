"""Runs a copy of a model on tensors with no data, so that the model itself can't notice."""

import copy
import random
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Call = tuple[nn.Module, Sequence[Any], Mapping[str, Any]]  # a model, and its arguments
_Arguments = Sequence[Any]
_Keywords = dict[str, Any] | None


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class _WithoutData(TorchFunctionMode):
    """Makes deepcopy give fake tensors: meta tensors that keep their device, for autocast."""

    def __init__(self) -> None:
        self.fakes = FakeTensorMode(
            allow_non_fake_inputs=True, allow_fallback_kernels=False, static_shapes=True
        )
        # The mode remembers results, and would then not ask the operator.
        self.fakes.cache_enabled = False
        # An extension that asked for an address would launch its kernel on a null pointer.
        self.fakes._allow_unsafe_data_ptr_access = False

    def __torch_function__(
        self,
        func: Callable[..., object],
        _: object,
        args: _Arguments = (),
        kwargs: _Keywords = None,
    ) -> object:
        if func is Tensor.__deepcopy__:
            return self.fakes.from_tensor(args[0])
        return func(*args, **kwargs or {})


def _copy(call: Call, copying: _WithoutData) -> Call:
    model = call[0]
    memo: dict[int, object] = {id(p): copying.fakes.from_tensor(p) for p in model.parameters()}
    for module in model.modules():
        for name, hooks in vars(module).items():
            if name.endswith("_hooks") and isinstance(hooks, OrderedDict):
                memo[id(hooks)] = OrderedDict()
    with copying:
        for module in model.modules():
            if isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
                memo[id(module)] = copy.deepcopy(module.module, memo)
        copied = copy.deepcopy(call, memo)
    for module in copied[0].modules():
        module._compiled_call_impl = module.forward  # goes around the global hooks too
    return copied


class _Contained(TorchDispatchMode):
    """Refuses operations whose effect would outlast the run.

    Tensors that are made from sizes alone stay real, since models keep them in global caches.
    """

    def __init__(self) -> None:
        super().__init__()
        self.own: set[int] = set()

    def __torch_dispatch__(
        self, func: OpOverload, _: object, args: _Arguments = (), kwargs: _Keywords = None
    ) -> object:
        kwargs = kwargs or {}
        if "c10d" in func.namespace or kwargs.get("generator") is not None:
            raise RuntimeError(f"{func} would be felt outside the model")
        for position, formal in enumerate(func._schema.arguments):
            if formal.is_write:
                written = args[position] if position < len(args) else kwargs.get(formal.name)
                if not self._memory(written) <= self.own:
                    raise RuntimeError(f"{func} would change a tensor outside the model")
        result = func(*args, **kwargs)
        shared = set() if func is torch.ops.aten.lift_fresh.default else self._memory(args)
        self.own |= self._memory(result) - shared
        return result

    @staticmethod
    def _memory(tree: object) -> set[int]:
        return {t.untyped_storage()._cdata for t in _tensors(tree) if type(t) is not FakeTensor}


@contextmanager
def _same_random_numbers_afterwards(gpus: Sequence[int]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy.random"):
            stack.callback(numpy.set_state, numpy.get_state())
        yield


def dry_run(call: Call, backward: bool) -> Callable[[], None]:
    """The run, in this thread's present modes, as a job for another thread.

    A new thread has none of this one's profilers, checkpoints or hooks on saved tensors.
    """
    gradients, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    autocast = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled()
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
    copying = _WithoutData()
    # With no GPU, a first entry installs a global device guard that dies with its thread.
    with copying.fakes:
        pass

    def run() -> None:
        model, args, kwargs = _copy(call, copying)
        with ExitStack() as stack:
            if stream is not None:
                stack.enter_context(torch.cuda.device(stream.device))
                stack.enter_context(torch.cuda.stream(stream))
            gpus = [] if stream is None else [stream.device.index]
            stack.enter_context(_same_random_numbers_afterwards(gpus))
            stack.enter_context(torch.inference_mode(inference))
            stack.enter_context(torch.set_grad_enabled(gradients))
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(_Contained())
            with torch.autocast("cuda", *autocast, cache_enabled=False):
                results = model(*args, **kwargs)
            outputs, inputs = (
                [tensor for tensor in _tensors(tree) if tensor.requires_grad]
                for tree in (results, (list(model.parameters()), args, kwargs))
            )
            if backward and outputs and inputs:
                seeds = [torch.ones_like(output) for output in outputs]
                torch.autograd.grad(outputs, inputs, seeds, allow_unused=True)

    return run
