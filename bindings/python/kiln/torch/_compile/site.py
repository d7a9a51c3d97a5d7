"""A convolution in the graph, as it takes over its neighbours."""

import operator
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch.fx import Node

from kiln.torch._compile.inductor import is_erased
from kiln.torch._compile.nodes import (
    call,
    computed_after,
    converted,
    erase_unused,
    fake,
    propagate,
    replace,
    shape,
)
from kiln.torch._compile.views import uncopied
from kiln.torch._fused import Activation, Epilogue, Layer, fused_convolution


class Note(NamedTuple):
    layer: str
    fused: str
    why: str  # a neighbour, or the layer itself, was left to Inductor


def layer_name(convolution: Node) -> str:
    """The path of the innermost module, or the node's name."""
    modules = list(convolution.meta.get("nn_module_stack", {}).values())
    # The path is Python, such as L['self']._modules['body'].conv.
    path = re.sub(r"\bL\['\w+'\]|\bgetattr\b|\b_modules\b", "", modules[-1][0]) if modules else ""
    return ".".join(re.findall(r"\w+", path)) or convolution.name


def _present(activation: Activation, **parts: object) -> list[str]:
    last = [] if activation == Activation() else [activation.name]
    return [name for name, part in parts.items() if part] + last


class Site:
    """Change `layer`, and then call `update`."""

    def __init__(self, convolution: Node, channels_last: bool) -> None:
        x, weight, bias, stride, padding, dilation, transposed, extra, groups = convolution.args
        axes = fake(x).dim() - 2
        stride, padding, dilation, extra = (
            tuple(values) * (axes // len(values)) for values in (stride, padding, dilation, extra)
        )
        self._layer: Layer[Node] = Layer(
            x,
            weight,
            stride=stride,
            pad_low=padding,
            pad_high=padding,
            dilation=dilation,
            groups=groups,
            transposed=transposed,
            output_padding=extra if transposed else (),
            epilogue=Epilogue(bias=bias and uncopied(bias)),
            channels_last=channels_last,
        )
        self.name = layer_name(convolution)
        self._padding = padding
        self.why: list[str] = []
        self.precision = ""  # what report() says of it, if it isn't the model's
        self._results: dict[str, Node] = {}
        self._tensors: list[Node] = []

        with convolution.graph.inserting_before(convolution):
            self.node = convolution.graph.call_function(fused_convolution)
        self.node.meta = {**convolution.meta, "kiln_site": self}
        self.node.meta.pop("tensor_meta", None)
        self.update()
        replace(convolution, self.result("y"))

    @property
    def layer(self) -> Layer[Node]:
        """It follows the node when a rewrite elsewhere replaces one of its inputs."""
        if self._tensors and not is_erased(self.node) and self._tensors != self.node.args[0]:
            self._layer, self._tensors = (
                Layer.from_arguments(*self.node.args[:2]),
                list(self.node.args[0]),
            )
        return self._layer

    @property
    def dtype(self) -> torch.dtype:
        """That of its result."""
        layer = self.layer
        return layer.quantization.dtype if layer.quantization else fake(layer.x).dtype

    @property
    def in_channels(self) -> int:
        return int(shape(self.layer.x)[1])

    @property
    def channels(self) -> int:
        return int(fake(self.node)[0].shape[1])

    def result(self, name: str) -> Node:
        if not self.has_readers(name):
            index = self.layer.results().index(name)
            self._results[name] = call(operator.getitem, self.node, index)
        return self._results[name]

    def has_readers(self, name: str) -> bool:
        return self._results.get(name) in self.node.users

    def can_read(self, nodes: Iterable[Node | None]) -> bool:
        return computed_after(self.node, filter(None, nodes)) is not None

    def update(self, layer: Layer[Node] | None = None) -> None:
        self._layer = layer or self.layer
        self._unify_vectors()
        before = self.node.all_input_nodes
        self._tensors, options = self._layer.arguments()
        self.node.args = list(self._tensors), options
        late = computed_after(self.node, self.node.all_input_nodes)
        assert late is not None
        for node in late:
            self.node.prepend(node)
        propagate(self.node)
        names = self.layer.results()
        for name in filter(self.has_readers, self._results):
            # A norm in place gives its result as y.
            self._results[name].update_arg(1, names.index(name) if name in names else 0)
            propagate(self._results[name])
        erase_unused(*before)

    def _unify_vectors(self) -> None:
        """The operator takes them all in the layer's type, or all in f32."""
        layer = self._layer
        parts = filter(None, (layer.epilogue, layer.channel_norm, layer.statistics))
        fields = [
            (part, name, node)
            for part in parts
            for name in ("scale", "weight", "bias")
            if (node := getattr(part, name, None))
        ]
        dtype = layer.quantization.dtype if layer.quantization else fake(layer.x).dtype
        if any(fake(node).dtype != dtype for _, _, node in fields):
            for part, name, node in fields:
                setattr(part, name, converted(node, torch.float32))

    def note(self) -> Note:
        return Note(self.name, ", ".join(self._parts()), "; ".join(dict.fromkeys(self.why)))

    def _parts(self) -> Iterator[str]:
        layer = self.layer
        epilogue = layer.second.epilogue if layer.second else layer.epilogue
        if self.precision:
            yield self.precision
        if layer.second:
            yield "the layer before"
        else:
            if prologue := layer.prologue:
                parts = _present(prologue.activation, a=prologue.a, b=prologue.b)
                yield f"prologue({', '.join(parts)})"
            if layer.upsample:
                yield "upsampling"
            if (layer.padding, layer.pad_low, layer.pad_high) != ("zeros", *[self._padding] * 2):
                yield f"padding({layer.padding})"
        scale = epilogue.scale or epilogue.alpha != 1
        yield from _present(
            epilogue.activation, scale=scale, bias=epilogue.bias, residual=epilogue.residual
        )
        if norm := layer.channel_norm:
            yield from _present(norm.activation, **{f"{norm.norm} norm": True})
        if layer.statistics:
            yield "statistics"


def producer(node: Node) -> Site | None:
    """The layer whose y this is."""
    if node.target is not operator.getitem or node.args[1] != 0:
        return None
    site: Site | None = node.args[0].meta.get("kiln_site")
    return site
