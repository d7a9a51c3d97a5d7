"""Moves the pointwise steps, upsampling and padding that precede a convolution into it."""

import dataclasses
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from kiln.torch._compile import borders
from kiln.torch._compile.activations import expression, named
from kiln.torch._compile.nodes import (
    aten,
    call,
    converted,
    equal,
    fake,
    is_product,
    operation,
    shape,
)
from kiln.torch._compile.site import Site
from kiln.torch._compile.steps import Kind, Step, composed, split_linear, step_before
from kiln.torch._compile.vectors import Vector
from kiln.torch._compile.views import is_copy, is_view
from kiln.torch._fused import Activation, Layer, Prologue


class _Start(NamedTuple):
    """A tensor that the convolution could read instead of its input."""

    source: Node
    steps: Sequence[Step]  # the pointwise ones that follow it, in order
    picks: borders.Picks | None  # None if no pixel moves
    shared: bool  # something else reads it too

    @property
    def computes(self) -> bool:
        return any(step.kind is not Kind.COPY for step in self.steps)


def _starts(site: Site, why: list[str]) -> Iterator[_Start]:
    """Nearest first."""
    layer = site.layer
    reads = layer.arguments()[0].count(layer.x)
    start = _Start(layer.x, [], None, reads > 1 or len(layer.x.users) > 1)
    while True:
        steps, picks = start.steps, start.picks
        step = step_before(start.source, site.dtype)
        if step and step.kind is not Kind.RESIDUAL:
            source, nodes, steps = step.source, set(step.nodes), [step, *steps]
        elif not layer.transposed and (move := borders.move_before(start.source)):
            # A pointwise step gives the same before a move as after it, except on added zeros.
            if start.computes and borders.has_zeros(move.picks):
                return
            outer = picks or borders.zero_padded(layer.x, layer.pad_low, layer.pad_high)
            source, nodes, picks = move.source, move.nodes, borders.chained(outer, move.picks)
        else:
            return
        inner = nodes - {start.source}
        shared = start.shared or any(not nodes >= each.users.keys() for each in inner)
        if shared and steps is not start.steps and steps[0].kind is not Kind.COPY:
            why.append("the steps before it: their result has other readers")
            return
        start = _Start(source, steps, picks, shared or not nodes >= source.users.keys())
        yield start


def _is_stored(site: Site, start: _Start) -> bool:
    """Whether the source is in memory anyway. If not, its kernel does the steps at no cost."""
    node = start.source
    if node.op == "placeholder":
        return not site.layer.channels_last or equal(fake(node).stride(1), 1)
    if start.shared:
        return True
    while is_view(node) or is_copy(node) or node.target is operator.getitem:
        node = node.args[0]
        if len(node.users) > 1:
            return True
    # Inductor calls a library for these, or has their inputs written in place.
    return operation(node) == "cat" or is_product(node) or not operation(node)


def _with_vectors(
    site: Site, a: Vector | None, b: Vector | None, act: Activation
) -> Prologue[Node]:
    first, second = (
        each and converted(each.tensor(site.in_channels, site.layer.weight), torch.float32)
        for each in (a, b)
    )
    if first and second and fake(first).dim() != fake(second).dim():
        wide = first if fake(first).dim() == 2 else second
        images = shape(wide)[0]
        sizes = [images if isinstance(images, int) else call(aten.sym_size.int, wide, 0), -1]
        first, second = (
            each if each is wide else call(aten.expand.default, each, sizes)
            for each in (first, second)
        )
    return Prologue(first, second, act)


def _prologue(site: Site, steps: Sequence[Step]) -> Prologue[Node] | None:
    linear, rest = split_linear(steps)
    if not any(step.operands for step in linear):
        linear, rest = [], list(steps)
    activation = named(rest)
    scales = any(
        step.kind is Kind.SCALE or (step.kind is Kind.SHIFT and step.terms()[0] != 1)
        for step in linear
    )
    shifts = any(step.kind is Kind.SHIFT for step in linear)
    # An expression may use a and b for anything, where the linear part leaves them free.
    free = [name for name, used in (("a", scales), ("b", shifts)) if not used]
    owners = {operand: step for step in rest for operand in step.operands}
    if len(owners) > len(free):
        return None
    names = dict(zip(owners, free, strict=False))
    source = f"({'a*' if scales else ''}x{'+b' if shifts else ''})" if scales or shifts else "x"
    if not (activation := activation or expression(rest, source, names, site.dtype)):
        return None
    scale, shift = composed(linear)
    vectors = {"a": scale if scales else None, "b": shift if shifts else None}
    vectors |= {name: owners[operand].vector(operand) for operand, name in names.items()}
    return _with_vectors(site, vectors["a"], vectors["b"], activation)


def _reading(site: Site, start: _Start, why: list[str]) -> Layer[Node] | None:
    layer, border = dataclasses.replace(site.layer), None
    if fake(start.source).dtype != site.dtype:
        return None
    if start.picks:
        ends = zip(shape(layer.x)[2:], layer.pad_low, layer.pad_high, strict=True)
        border = borders.border(start.picks, start.source, [sum(each) for each in ends])
        if not border:
            return None
    if start.computes and not _is_stored(site, start):
        why.append("the steps before it: they cost nothing in the kernel that makes their input")
        return None
    if all(step.kind in (Kind.COPY, Kind.SCALE) and not step.operands for step in start.steps):
        alpha = layer.epilogue.alpha * composed(start.steps).scale.factor
        layer.epilogue = dataclasses.replace(layer.epilogue, alpha=alpha)
    elif prologue := _prologue(site, start.steps):
        layer.prologue = prologue
    else:
        why.append("the steps before it: a prologue has two values for each channel")
        return None
    if border:
        layer.padding, layer.pad_low, layer.pad_high = border.padding, border.low, border.high
        layer.upsample = border.upsample if max(border.upsample) > 1 else ()
    layer.x = start.source
    return layer


def _furthest(site: Site, starts: Sequence[_Start], why: list[str]) -> Layer[Node]:
    found = (_reading(site, start, why) for start in reversed(starts))
    return next(filter(None, found), site.layer)


def with_prologue(site: Site, why: list[str]) -> Layer[Node]:
    """The layer as it would be with all that it can take. `why` gets the reasons for the rest."""
    return _furthest(site, list(_starts(site, why)), why)


def with_border(site: Site) -> Layer[Node]:
    """Likewise, with padding and upsampling but no arithmetic."""
    return _furthest(site, [start for start in _starts(site, []) if not start.computes], [])


def fuse_prologue(site: Site) -> None:
    if (layer := with_prologue(site, site.why)) is not site.layer:
        site.update(layer)
