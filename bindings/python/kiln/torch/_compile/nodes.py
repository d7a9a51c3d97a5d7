"""Reads and edits an ATen graph, keeping its order and its fake tensors right."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg

from kiln.torch._compile.inductor import is_erased, statically_known_true, with_fakes, without_modes

aten, prims = torch.ops.aten, torch.ops.prims

Size = Any  # an int or a SymInt
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def fake(node: Node) -> torch.Tensor:
    return node.meta["val"]


def is_tensor(value: object) -> bool:
    return isinstance(value, Node) and isinstance(value.meta.get("val"), torch.Tensor)


def shape(node: Node) -> tuple[Size, ...]:
    return tuple(fake(node).shape)


def equal(left: Size, right: Size) -> bool:
    """For every value of the symbols. This adds no guard."""
    return bool(statically_known_true(left == right))


def same_sizes(left: Sequence[Size], right: Sequence[Size]) -> bool:
    return len(left) == len(right) and all(map(equal, left, right))


def example(size: Size) -> int | None:
    """The value in the call that is being compiled, unless it depends on data."""
    return size.node.hint if isinstance(size, (torch.SymInt, torch.SymFloat)) else size


def argument(node: Node, index: int, name: str, default: object = None) -> Any:  # noqa: ANN401
    return node.args[index] if index < len(node.args) else node.kwargs.get(name, default)


def operation(node: Node) -> str:
    """The name of an ATen operator or a prim, without its overload. Empty for other nodes."""
    known = getattr(node.target, "namespace", None) in ("aten", "prims")
    return node.target.overloadpacket.__name__ if known else ""


def is_product(node: Node) -> bool:
    """Of matrices, or ATen's convolution or attention."""
    name = operation(node)
    return name in ("mm", "addmm", "bmm", "baddbmm", "convolution") or "attention" in name


def propagate(node: Node) -> None:
    """Computes the node's fake value from those of its inputs."""
    node.meta["val"] = with_fakes(node.target, *node.args, **node.kwargs)


def call(target: Callable[..., object], *args: object, **kwargs: object) -> Node:
    """A new node, as early in the graph as its inputs allow."""
    inputs: list[Node] = []
    map_arg((args, kwargs), inputs.append)
    return call_after(max(inputs), target, *args, **kwargs)


def call_after(last: Node, target: Callable[..., object], *args: object, **kwargs: object) -> Node:
    while last.op == "placeholder" and last.next.op == "placeholder":
        last = last.next
    with last.graph.inserting_after(last):
        node = last.graph.call_function(target, args, kwargs)
    propagate(node)
    return node


def converted(node: Node, dtype: torch.dtype) -> Node:
    same = fake(node).dtype == dtype
    return node if same else call(prims.convert_element_type.default, node, dtype)


def erase_unused(*nodes: Node) -> None:
    """Also whatever only they read, so that a node's users are always its true readers."""
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if not (node.users or is_erased(node) or node.is_impure()):
            waiting += node.all_input_nodes
            node.graph.erase_node(node)


def replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    erase_unused(old)


def computed_after(anchor: Node, nodes: Iterable[Node]) -> list[Node] | None:
    """What must move for `anchor` to read `nodes`. None for a cycle, or if an effect would move."""
    found: set[Node] = set()
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if node < anchor or node in found:
            continue
        if node is anchor or node.is_impure():
            return None
        found.add(node)
        waiting += node.all_input_nodes
    return sorted(found)


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """For small computations while compiling, which no fake mode or tracer should see."""
    with without_modes(), torch.device("cpu"):
        yield
