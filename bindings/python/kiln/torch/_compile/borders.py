"""Recognises padding and upsampling by where each pixel comes from.

PyTorch states them as gathers, scatters, concatenations and expansions, and users have more ways.
Each only picks pixels along an axis. So the picks are followed for the example's sizes, and then
compared with those of every border that the library has.
"""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from kiln.torch._compile.inductor import another_example
from kiln.torch._compile.nodes import (
    Size,
    argument,
    equal,
    example,
    fake,
    is_tensor,
    operation,
    real_tensors,
    same_sizes,
    shape,
)
from kiln.torch._compile.steps import region_before
from kiln.torch._compile.vectors import number
from kiln.torch._compile.views import is_copy, is_reshape, uncopied

# For each spatial axis, the index of the source's pixel that lies at each place, or one of these.
Picks = list[Tensor]
ZERO, UNSET = -1, -2
_LARGEST_FACTOR = 1024  # of upsampling
_PADDINGS = "zeros", "replicate", "reflect", "circular"


class Move(NamedTuple):
    source: Node
    nodes: set[Node]
    picks: Picks


class Border(NamedTuple):
    padding: str
    upsample: tuple[int, ...]
    low: tuple[int, ...]
    high: tuple[int, ...]


class _UnknownError(Exception):
    """The nodes do more than pick pixels along each axis."""


def _require(condition: object) -> None:
    if not condition:
        raise _UnknownError


def _known(value: object, value_of: Callable[[Size], Any] = example) -> Any:  # noqa: ANN401
    """An argument's value, if it follows from sizes alone."""
    if not isinstance(value, Node):
        return value
    if not is_tensor(value):
        _require(isinstance(fake(value), (int, float, torch.SymInt, torch.SymFloat)))
        _require(example(fake(value)) is not None)
        return value_of(fake(value))
    tags = getattr(value.target, "tags", ())
    _require(
        operation(value) not in ("", "empty") and torch.Tag.nondeterministic_seeded not in tags
    )
    args, kwargs = map_arg((value.args, value.kwargs), lambda each: _known(each, value_of))
    return value.target(*args, **{**kwargs, **({"device": "cpu"} if "device" in kwargs else {})})


def _lengths(node: Node) -> list[int]:
    lengths = [example(size) for size in shape(node)[2:]]
    _require(all(lengths))
    return [length or 0 for length in lengths]


def _filling(node: Node) -> int | None:
    """For a tensor that holds nothing of any source."""
    while operation(node) == "slice":
        node = node.args[0]
    return UNSET if operation(node) == "empty" else ZERO if number(node) == 0 else None


def _repeated(node: Node) -> Node | None:
    """x, if the node repeats each of its pixels by way of further axes."""
    if not is_reshape(node):
        return None
    wide = uncopied(node.args[0])
    if operation(wide) != "expand":
        return None
    x = narrow = wide.args[0]
    while is_reshape(x) or is_copy(x):
        x = x.args[0]
        if fake(x).dim() == fake(node).dim():
            break
    if fake(x).dim() != fake(node).dim() or fake(narrow).dim() != fake(wide).dim():
        return None
    # Each axis of x must be followed by its own repeats, if it has any.
    pairs = [p for p in zip(shape(narrow), shape(wide), strict=True) if not equal(p[1], 1)]
    for before, after in zip(shape(x), shape(node), strict=True):
        size = 1
        if not equal(before, 1):
            if not pairs or not same_sizes(pairs.pop(0), (before, before)):
                return None
            size = before
        while not equal(size, after):
            if not pairs or not equal(pairs[0][0], 1):
                return None
            size = size * pairs.pop(0)[1]
    return None if pairs else x


def _inputs(node: Node) -> list[Node]:
    name = operation(node)
    if x := _repeated(node):
        inputs = [x]
    elif name in ("cat", "slice_scatter"):
        inputs = node.args[0] if name == "cat" else node.args[:2]
    elif name == "copy":
        inputs = [node.args[1]]
    elif name in _MOVES or is_copy(node):
        inputs = [node.args[0]]
    else:
        return []
    fits = all(
        fake(each).dim() == fake(node).dim()
        and fake(each).dtype == fake(node).dtype
        and same_sizes(shape(each)[:2], shape(node)[:2])
        for each in inputs
    )
    return [each for each in inputs if _filling(each) is None] if fits else []


def _axis(node: Node, dim: int) -> int:
    axis: int = dim % fake(node).dim() - 2
    _require(axis >= 0)
    return axis


def _keeps_its_end(bound: Node | int | None, size: Size) -> bool:
    """Whether a slice's bound stays as far from the nearer end as it is in the example."""
    value, length = _known(bound), example(size) or 0
    if isinstance(bound, Node):
        return equal(size - fake(bound), length - value) and 2 * value >= length
    return value is None or value == sys.maxsize or 2 * abs(value) <= length


def _range(node: Node, first: int) -> tuple[int, slice]:
    """The arguments of a slice, which start at this index."""
    names = enumerate(("start", "end", "step"), first + 1)
    start, end, step = (argument(node, index, name) for index, name in names)
    axis = _axis(node, argument(node, first, "dim", 0))
    size = shape(node.args[0])[axis + 2]
    _require(
        equal(size, example(size)) or (_keeps_its_end(start, size) and _keeps_its_end(end, size))
    )
    return axis, slice(*map(_known, (start, end, step)))


def _slice(node: Node, picks: Picks) -> None:
    axis, part = _range(node, 1)
    picks[axis] = picks[axis][part]


def _flip(node: Node, picks: Picks) -> None:
    for dim in node.args[1]:
        picks[_axis(node, dim)] = picks[_axis(node, dim)].flip(0)


def _tile(node: Node, picks: Picks) -> None:
    for axis, length in enumerate(_lengths(node)):
        picks[axis] = picks[axis].repeat(length // len(picks[axis]))


def _pad(node: Node, picks: Picks) -> None:
    _require(number(argument(node, 2, "value", 0)) == 0)
    amounts = node.args[1]
    for index, ends in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        if ends != (0, 0):
            _require(all(isinstance(end, int) for end in ends))
            axis = _axis(node, -1 - index)
            picks[axis] = torch.constant_pad_nd(picks[axis], ends, ZERO)


def _holds_at_other_sizes(node: Node, dim: int, row: Tensor) -> bool:
    """Indices can be any function of the sizes: a roll by the example's length moves nothing."""
    before, after = shape(node.args[0])[dim], shape(node)[dim]
    length = another_example(before)
    try:
        other = _known(node.args[1][dim], another_example).flatten().long()
    except RuntimeError:
        return False
    if length == example(before) and torch.equal(other, row):
        return True
    fits = ((padding, _fit(row, padding, before, after)) for padding in _PADDINGS)
    rows = (_picks(padding, length, *fit) for padding, fit in fits if fit)
    return any(each is not None and torch.equal(each, other) for each in rows)


def _gather(node: Node, picks: Picks) -> None:
    dims = [dim for dim, index in enumerate(node.args[1]) if index is not None]
    _require(dims == list(range(dims[0], dims[-1] + 1)))
    for dim in dims:
        index, axis = _known(node.args[1][dim]), _axis(node, dim)
        # It must vary along its own axis only.
        _require(index.dtype in (torch.int32, torch.int64) and index.dim() > dims[-1] - dim)
        _require(index.shape[dim - dims[-1] - 1] == index.numel() == _lengths(node)[axis])
        _require(index.abs().max() < len(picks[axis]))
        row = index.flatten().long()
        _require(_holds_at_other_sizes(node, dim, row))
        picks[axis] = picks[axis][row]


_MOVES = {
    "slice": _slice,
    "rev": _flip,
    "flip": _flip,
    "expand": _tile,
    "repeat": _tile,
    "constant_pad_nd": _pad,
    "index": _gather,
    "_unsafe_index": _gather,
}


def _join(node: Node, known: dict[Node, Picks]) -> Picks:
    """A concatenation or a scatter, whose parts must agree along every other axis."""
    scatters = operation(node) == "slice_scatter"
    parts = node.args[:2] if scatters else node.args[0]
    axis, span = _range(node, 2) if scatters else (_axis(node, argument(node, 1, "dim", 0)), None)
    first, *others = (known[part] for part in parts if part in known)
    for other in others:
        _require(all(i == axis or torch.equal(other[i], first[i]) for i in range(len(first))))
    rows = [
        known[part][axis] if part in known else torch.full([_lengths(part)[axis]], _filling(part))
        for part in parts
    ]
    row = rows[0].clone() if scatters else torch.cat(rows)
    if scatters:
        row[span] = rows[1]
    return [*first[:axis], row, *first[axis + 1 :]]


def _follow(node: Node, known: dict[Node, Picks]) -> Picks:
    name = operation(node)
    if name in ("cat", "slice_scatter"):
        return _join(node, known)
    picks = list(known[_inputs(node)[0]])
    if _repeated(node):
        counts = map(operator.floordiv, _lengths(node), map(len, picks))
        return [row.repeat_interleave(count) for row, count in zip(picks, counts, strict=True)]
    if name == "copy":
        _tile(node, picks)
    elif not is_copy(node):
        _MOVES[name](node, picks)
    return picks


def _between(source: Node, result: Node) -> set[Node]:
    found, waiting = set(), [result]
    while waiting:
        node = waiting.pop()
        if source < node and node not in found:
            found.add(node)
            waiting += node.all_input_nodes
    return {node for node in found if is_tensor(node)}


def move_before(result: Node) -> Move | None:
    """From the nearest tensor of which the result only picks pixels."""
    if not (region := region_before(result, _inputs)):
        return None
    source, nodes = region
    try:
        with real_tensors():
            known = {source: [torch.arange(length) for length in _lengths(source)]}
            for node in nodes:
                known[node] = _follow(node, known)
    except _UnknownError:
        return None
    return Move(source, _between(source, result), known[result])


def zero_padded(x: Node, low: Sequence[int], high: Sequence[int]) -> Picks:
    with real_tensors():
        rows = zip(_lengths(x), low, high, strict=True)
        return [torch.constant_pad_nd(torch.arange(length), ends, ZERO) for length, *ends in rows]


def chained(outer: Picks, inner: Picks) -> Picks:
    with real_tensors():
        rows = zip(outer, inner, strict=True)
        return [torch.where(row < 0, row, source[row.clamp(min=0)]) for row, source in rows]


def has_zeros(picks: Picks) -> bool:
    with real_tensors():
        return any(bool((row < 0).any()) for row in picks)


def _picks(padding: str, length: int, times: int, low: int, high: int) -> Tensor | None:
    size = length * times
    places = torch.arange(-low, size + high)
    if padding == "zeros":
        return torch.where((places >= 0) & (places < size), places // times, ZERO)
    if padding == "replicate":
        return places.clamp(0, size - 1) // times
    if padding == "reflect":
        return (
            (size - 1 - (size - 1 - places.abs()).abs()) // times if max(low, high) < size else None
        )
    return places % size // times if max(low, high) <= size else None


def _fit(row: Tensor, padding: str, before: Size, after: Size) -> tuple[int, int, int] | None:
    """The factor, and the padding at each end. The sizes must agree whatever the symbols are."""
    length = example(before) or 0
    for times in range(1, min(len(row) // length, _LARGEST_FACTOR) + 1):
        extra = len(row) - length * times
        if not equal(after, before * times + extra):
            continue
        # In a tiny example, borders that differ at other sizes can look the same.
        if padding != "zeros" and 2 * extra >= length and not equal(before, length):
            continue
        starts = (row[: extra + 1] == 0).nonzero().flatten().tolist()
        for low in starts:
            picks = _picks(padding, length, times, low, extra - low)
            if picks is not None and torch.equal(picks, row):
                return times, low, extra - low
    return None


def border(picks: Picks, source: Node, sizes: Sequence[Size]) -> Border | None:
    """The upsampling and padding that give these picks of the source, which have these sizes."""
    with real_tensors():
        for padding in _PADDINGS:
            axes = zip(picks, shape(source)[2:], sizes, strict=True)
            fits = [_fit(row, padding, before, after) for row, before, after in axes]
            if all(fits):
                return Border(padding, *zip(*filter(None, fits), strict=True))
    return None
