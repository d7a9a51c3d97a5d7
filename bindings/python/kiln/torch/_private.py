"""Every private name of PyTorch's that kiln.torch uses.

Those of the compiler, which is slow to import, are in _compile/inductor.py.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DispatchKey, DispatchKeySet, _functorch
from torch._prims_common import suggest_memory_format
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode as current_function_mode
from torch.utils._pytree import tree_leaves

__all__ = ["current_function_mode", "suggest_memory_format", "tree_leaves"]

Hook = Callable[..., None]

_AUTOCAST = DispatchKeySet(DispatchKey.AutocastCUDA) | DispatchKeySet(DispatchKey.AutocastCPU)
_AUTOGRAD = DispatchKeySet(DispatchKey.AutogradFunctionality)

below_autocast = partial(torch._C._ExcludeDispatchKeyGuard, _AUTOCAST)
below_autograd = partial(torch._C._ExcludeDispatchKeyGuard, _AUTOCAST | _AUTOGRAD)

is_jit_tracing: Callable[[], bool] = torch._C._is_tracing
in_torch_func: Callable[[], bool] = torch._C._are_functorch_transforms_active


def in_forward_mode() -> bool:
    return bool(forward_ad._current_level >= 0)


def in_functionalize() -> bool:
    transform = _functorch.peek_interpreter_stack()
    return transform is not None and transform.key() == _functorch.TransformType.Functionalize


def plain_apply(function: type) -> Callable[..., Tensor]:
    """Function.apply without its Python, which is slow, and all for torch.func."""
    return super(torch.autograd.Function, function).apply


def set_hooks(module: nn.Module, before: Hook, after: Hook) -> None:
    """Under a name: a number could be given out again in a process that unpickles the module."""
    module._forward_pre_hooks["kiln"] = before
    keep_hook_after(module, after)
    # Dynamo would reuse a graph from a module with no hooks. It does check this table's type.
    module._parameters = OrderedDict(module._parameters)


def keep_hook_after(module: nn.Module, after: Hook) -> None:
    """Quantisation hands a module's hooks on to its replacement, but not always both."""
    if "kiln" not in module._forward_hooks_always_called:
        module._forward_hooks["kiln"] = after
        module._forward_hooks_always_called["kiln"] = True


def hook_before(module: nn.Module, among: Sequence[Hook]) -> Hook | None:
    """Wherever quantisation has moved it."""
    hooks = module._forward_pre_hooks.values()
    return next((hook for hook in hooks if hook in among), None)


def hook_tables(module: nn.Module) -> list[dict[Any, Any]]:
    tables = (table for name, table in vars(module).items() if name.endswith("_hooks"))
    return [table for table in tables if isinstance(table, dict)]


def call_instead(module: nn.Module, call: Callable[..., object] | None) -> None:
    """Calling the module then goes around every hook, the global ones too."""
    module._compiled_call_impl = call


def uncompiled(module: nn.Module) -> nn.Module | None:
    """The module inside one that torch.compile returned."""
    return module._modules.get("_orig_mod")
