"""A linear layer over an image's channels is a 1x1 convolution.

Its data gradient becomes one where that can take an activation's derivative, which saves a trip
through memory for the derivative and one for the bias gradient. Its other passes stay with cuBLAS.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from kiln.torch._compile import layouts
from kiln.torch._compile.nodes import aten, equal, fake, operation, same_sizes, shape
from kiln.torch._compile.training import activations
from kiln.torch._compile.training.activations import Backward
from kiln.torch._compile.training.edits import is_stored, only_user, substitute
from kiln.torch._compile.training.passes import DATA_GRADIENT, Passes, pixel_axes
from kiln.torch._compile.trust import refusal
from kiln.torch._compile.views import is_reshape


def _product_before(found: Backward) -> Node | None:
    reader, node = found.node, found.node.args[0]
    while only_user(node) is reader and is_reshape(node):
        reader, node = node, node.args[0]
    if only_user(node) is not reader or operation(node) != "mm":
        return None
    # Matrix products and convolutions have separate switches for TF32.
    is_image = fake(found.point).dim() in (4, 5) and fake(node).itemsize == 2
    return node if is_image and equal(shape(node)[1], shape(found.point)[-1]) else None


def _as_images(rows: Tensor, matrix: Tensor, point: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    dy = rows.reshape(*point.shape[:-1], -1).movedim(-1, 1)
    return dy, matrix.reshape(*matrix.shape, *[1] * (point.dim() - 2)), point.movedim(-1, 1)


def _column_sums(node: Node) -> Iterator[Node]:
    leading = list(range(fake(node).dim() - 1))
    for user in node.users:
        if is_reshape(user) and shape(user) and equal(shape(user)[-1], shape(node)[-1]):
            yield from _column_sums(user)
        elif (
            user.target is aten.sum.dim_IntList
            and user.args[1] == leading
            and user.kwargs.get("dtype") in (None, torch.float32)  # as CUDA's autocast asks
        ):
            yield user


def _restate(found: Backward, product: Node, passes: Passes) -> None:
    old, graph, (rows, matrix) = found.node, product.graph, product.args
    # Inductor would copy a view that is flattened and then unflattened.
    if is_reshape(rows) and same_sizes(shape(rows.args[0])[:-1], shape(old)[:-1]):
        rows = rows.args[0]
    with layouts.in_place_of(old):
        dy, weight, point = layouts.trace(graph, _as_images, rows, matrix, found.point)
        ones, zeros = ([each] * (fake(dy).dim() - 2) for each in (1, 0))
        window = ones, zeros, ones, True, zeros, 1
        convolution = layouts.call(graph, aten.convolution.default, dy, weight, None, *window)
        if refusal(convolution):
            return
        images = {old.args[0]: convolution, found.point: point}
        gradient = layouts.call(graph, old.target, *map_arg(old.args, images.get), **old.kwargs)
        axes = pixel_axes(fake(gradient))
        result = layouts.call(graph, aten.permute.default, gradient, [0, *axes, 1])
        total = layouts.call(graph, aten.sum.dim_IntList, gradient, [0, *axes], dtype=torch.float32)
    for each in list(_column_sums(old)):
        substitute(each, total)
    substitute(old, result)
    passes.take_convolution(convolution, DATA_GRADIENT)


def restate_data_gradients(graph: Graph, passes: Passes) -> None:
    for found in list(filter(None, map(activations.backward, graph.nodes))):
        if (product := _product_before(found)) and is_stored(found.point):
            _restate(found, product, passes)
