"""Turns a convolution and each of its gradients into a call of Kiln's operator."""

import dataclasses
import operator
from collections.abc import Iterator

import torch
from torch.fx import Graph, Node

from kiln.torch._compile import layouts
from kiln.torch._compile.inductor import is_erased
from kiln.torch._compile.nodes import aten, computed_after, fake, operation, propagate, shape
from kiln.torch._compile.site import layer_name
from kiln.torch._compile.training.edits import is_conversion, substitute
from kiln.torch._compile.trust import doubt_about, plain_layer
from kiln.torch._compile.views import uncopied
from kiln.torch._fused import Activation, Layer, fused_convolution
from kiln.torch._report import Fusion

FORWARD, DATA_GRADIENT, FILTER_GRADIENT = "forward", "data gradient", "filter gradient"


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def pixel_axes(tensor: torch.Tensor) -> list[int]:
    return list(range(2, tensor.dim()))


class Pass:
    """Change a copy of the layer from `layer()`, and then call `restate`."""

    def __init__(
        self, name: str, kind: str, old: Node, layer: Layer[Node], like: Node | None
    ) -> None:
        """A gradient has the shape of `like`."""
        self.name, self.kind, graph = name, kind, old.graph
        with layouts.in_place_of(old):
            sizes = like and [
                size if isinstance(size, int) else layouts.call(graph, aten.sym_size.int, like, i)
                for i, size in enumerate(shape(like))
            ]
            self.node = layouts.call(graph, fused_convolution, *layer.arguments(), sizes)
        self.y = self.result("y")
        substitute(old, self.y)

    def layer(self) -> Layer[Node]:
        return Layer.from_arguments(*self.node.args[:2])

    def result(self, name: str) -> Node:
        graph, index = self.node.graph, self.layer().results().index(name)
        with graph.inserting_after(self.node):
            item = layouts.call(graph, operator.getitem, self.node, index)
        item.meta |= layouts.tags(self.node)
        return item

    def can_read(self, *nodes: Node | None) -> bool:
        return computed_after(self.node, filter(None, nodes)) is not None

    def restate(self, layer: Layer[Node]) -> None:
        """It may only add results after those that there are."""
        self.node.args = *layer.arguments(), self.node.args[2]
        for node in computed_after(self.node, self.node.all_input_nodes) or ():
            self.node.prepend(node)
        propagate(self.node)

    def takes_derivative(self) -> bool:
        """The grouped kernels would add a pass for it, which Inductor's kernels don't need."""
        return self.kind == DATA_GRADIENT and self.layer().groups == 1

    def note(self) -> Fusion:
        return Fusion(f"{self.name} {self.kind}", ", ".join(self._parts()), self._why())

    def _parts(self) -> Iterator[str]:
        layer = self.layer()
        epilogue, derivative = layer.epilogue, layer.derivative
        parts = {
            "bias": epilogue.bias,
            "residual": epilogue.residual,
            epilogue.activation.name: epilogue.activation != Activation(),
            "statistics": layer.statistics,
            "f32 result": layer.wide,
        }
        if derivative:
            parts[f"derivative({derivative.activation.name})"] = (
                derivative.activation != Activation()
            )
            parts |= {"norm's sums": derivative.norm_groups, "bias sum": derivative.bias_gradient}
        return (name for name, present in parts.items() if present)

    def _why(self) -> str:
        layer = self.layer()
        if layer.statistics or (layer.derivative and layer.derivative.norm_groups):
            return "the norm needs the whole result first"
        readers = dict.fromkeys(filter(None, map(operation, self.y.users)))
        is_grouped = self.kind == DATA_GRADIENT and not self.takes_derivative()
        cause = ", since the layer has groups" * is_grouped
        return f"left to Inductor{cause}: {', '.join(readers)}" if readers else ""


class Passes:
    """All those of a graph. The ones that Kiln may not take stay ATen's."""

    def __init__(self, graph: Graph) -> None:
        self._taken: list[Pass] = []
        self._refused: list[Fusion] = []
        self._names: dict[Node, str] = {}  # by filter
        for node in list(graph.nodes):
            if node.target is aten.convolution.default:
                self.take_convolution(node, FORWARD)
            elif node.target is aten.convolution_backward.default:
                self._take_backward(node)

    @property
    def taken(self) -> list[Pass]:
        return [each for each in self._taken if not is_erased(each.node)]

    def of_kind(self, kind: str) -> list[Pass]:
        return [each for each in self.taken if each.kind == kind]

    def producer(self, y: Node) -> Pass | None:
        return next((each for each in self.taken if each.y is y), None)

    def notes(self) -> list[Fusion]:
        return [each.note() for each in self.taken] + self._refused

    def _allows(self, name: str, kind: str, layer: Layer[Node] | None, old: Node) -> bool:
        if doubt := doubt_about(layer, fake(old)):
            self._refused.append(Fusion(f"{name} {kind}", "", f"left to PyTorch: {doubt}"))
        return not doubt

    def take_convolution(self, node: Node, kind: str) -> None:
        x, weight, bias, *window = node.args
        name, layer = layer_name(node), plain_layer(x, weight, window)
        self._names[weight] = name
        if self._allows(name, kind, layer, node) and layer:
            layer.epilogue.bias = bias and _as_given(bias)
            self._taken.append(Pass(name, kind, node, layer, None))

    def _take_backward(self, node: Node) -> None:
        gradient, x, weight, _, *window, _ = node.args
        name, forward = self._names.get(weight, node.name), plain_layer(x, weight, window)
        items = {item.args[1]: item for item in node.users}
        for index, kind, like in ((0, DATA_GRADIENT, x), (1, FILTER_GRADIENT, weight)):
            layer = forward and _gradient_of(forward, kind, gradient)
            if (old := items.get(index)) and self._allows(name, kind, layer, old) and layer:
                # Under autocast the parameter is f32.
                dtypes = {is_conversion(user) and fake(user).dtype for user in old.users}
                layer.wide = index == 1 and fake(old).itemsize == 2 and dtypes == {torch.float32}
                self._taken.append(Pass(name, kind, old, layer, like))
        if old := items.get(2):
            axes, dtype = [0, *pixel_axes(fake(gradient))], widened(fake(gradient).dtype)
            with layouts.in_place_of(old):
                total = layouts.call(node.graph, aten.sum.dim_IntList, gradient, axes, dtype=dtype)
            substitute(old, total)
        left = {item.args[1] for item in node.users}
        node.update_arg(len(node.args) - 1, [index in left for index in range(3)])


def _as_given(bias: Node) -> Node:
    """The operator takes a bias in f32, which saves autocast's kernel."""
    given = uncopied(bias)
    return given if fake(given).dtype == torch.float32 else bias


def _gradient_of(forward: Layer[Node], kind: str, gradient: Node) -> Layer[Node]:
    if kind == DATA_GRADIENT:
        return dataclasses.replace(forward, x=gradient, transposed=not forward.transposed)
    x, dy = (gradient, forward.x) if forward.transposed else (forward.x, gradient)
    return dataclasses.replace(forward, x=x, weight=dy, filter_gradient=True)
