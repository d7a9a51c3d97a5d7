"""Moves what follows a forward pass or a data gradient into its epilogue."""

from collections.abc import Sequence

from torch.fx import Node

from kiln.torch._compile import layouts
from kiln.torch._compile.nodes import argument, aten, converted, fake, is_tensor, same_sizes, shape
from kiln.torch._compile.training import activations, norms
from kiln.torch._compile.training.activations import PIECEWISE_LINEAR, Backward
from kiln.torch._compile.training.edits import is_stored, only_user, substitute, unwidened
from kiln.torch._compile.training.norms import Restated
from kiln.torch._compile.training.passes import Pass, widened
from kiln.torch._fused import Derivative

_NORM_VECTORS = "norm_weight_gradient", "norm_bias_gradient", "next_p", "next_q", "next_r"


def _alike(node: object, y: Node) -> bool:
    if not isinstance(node, Node) or not is_tensor(node):
        return False
    return fake(node).dtype == fake(y).dtype and same_sizes(shape(node), shape(y))


def _in_one_checkpoint(first: Node, second: Node) -> bool:
    return bool(first.meta.get("ac_graph_id") == second.meta.get("ac_graph_id"))


def fuse_residual(site: Pass) -> None:
    """In a data gradient, that is the gradient of a skip connection."""
    total = only_user(site.y)
    if not total or total.target is not aten.add.Tensor or total.kwargs.get("alpha", 1) != 1:
        return
    other = total.args[total.args[0] is site.y]
    if _alike(other, site.y) and site.can_read(other) and _in_one_checkpoint(total, site.y):
        layer = site.layer()
        layer.epilogue.residual = other
        site.restate(layer)
        substitute(total, site.y)


def fuse_activation(site: Pass) -> None:
    """If the backward pass can do without the raw result."""
    node = next(filter(activations.forward, site.y.users), None)
    activation = node and activations.forward(node)
    if not node or not activation or not _in_one_checkpoint(node, site.y):
        return
    for user in site.y.users.keys() - {node}:
        found = activations.backward(user)
        if not found or found.activation != activation or activation.name not in PIECEWISE_LINEAR:
            return
        if user.args[0] is site.y:
            return
    layer = site.layer()
    layer.epilogue.activation = activation
    site.restate(layer)
    substitute(node, site.y)


def _activation_after(site: Pass) -> Backward | None:
    gradient, user = site.y, only_user(site.y)
    if user and unwidened(user) is site.y:
        gradient, user = user, only_user(user)
    found = user and activations.backward(user)
    return found if found and found.node.args[0] is gradient else None


def _derivative(found: Backward, forward: Restated | None) -> Derivative[Node] | None:
    """Reads only tensors that the backward pass keeps anyway, and as few as it can."""
    activation, point = found.activation, found.point
    source: Node | None = point
    if found.at_result:
        source = point.args[0] if activations.forward(point) == activation else None
    if forward and source is forward.result:
        return Derivative(activation, raw=forward.norm.raw, a=forward.a, b=forward.b)
    is_linear = activation.name in PIECEWISE_LINEAR
    if found.at_result or (is_linear and is_stored(point)):
        return Derivative(activation, activated=point)
    if is_linear:
        results = (user for user in point.users if activations.forward(user) == activation)
        return next((Derivative(activation, activated=result) for result in results), None)
    return Derivative(activation, raw=point) if is_stored(point) else None


def _add_norm(derivative: Derivative[Node], forward: Restated) -> None:
    norm, dtype = forward.norm, fake(forward.norm.raw).dtype
    derivative.raw, derivative.norm_groups = norm.raw, norm.groups
    derivative.mean, derivative.variance = forward.mean, forward.variance
    derivative.weight = norm.weight
    if norm.weight and fake(norm.weight).dtype != dtype:
        derivative.weight = converted(norm.weight, widened(dtype))
    derivative.bias_gradient = bool(norms.raw_gradient_sums(norm))


def _norm_reading(gradient: Node, site: Pass, restated: Sequence[Restated]) -> Restated | None:
    readers = (each for each in restated if norms.incoming_gradient(each.norm) is gradient)
    return next((each for each in readers if _alike(each.norm.raw, site.y)), None)


def fuse_derivative(site: Pass, restated: list[Restated]) -> None:
    """A norm whose backward it restates is removed from the list."""
    found = _activation_after(site)
    forward = _norm_reading(found.node if found else site.y, site, restated)
    derivative = _derivative(found, forward) if found else Derivative()
    if not derivative or not (found or forward):
        return
    tensors = derivative.raw, derivative.activated
    if not all(_alike(tensor, site.y) for tensor in filter(None, tensors)):
        return
    if forward and derivative.raw not in (None, forward.norm.raw):
        forward = None
    layer = site.layer()
    if forward:
        _add_norm(derivative, forward)
        layer.epsilon = forward.norm.epsilon
    layer.derivative = derivative
    if not site.can_read(*layer.arguments()[0]):
        return
    site.restate(layer)
    if found:
        substitute(found.node, site.y)
    if forward:
        names = [*_NORM_VECTORS, *["bias_gradient"] * derivative.bias_gradient]
        norms.restate_backward(forward, [site.result(name) for name in names])
        restated.remove(forward)


def recompute_slope(forward: Restated) -> None:
    """Inductor's kernels for the norm's backward read `raw` anyway, so they can do without the
    activation's result."""
    gradient = norms.incoming_gradient(forward.norm)
    found = gradient and activations.backward(gradient)
    is_linear = found and found.activation.name in PIECEWISE_LINEAR
    if found and is_linear and found.at_result and found.point.args[0] is forward.result:
        found.node.update_arg(1, forward.result)


def _is_channel_slice(node: Node) -> bool:
    return node.target is aten.slice.Tensor and argument(node, 1, "dim", 0) == 1


def fuse_bias_sums(site: Pass) -> None:
    """Also those of the parts of a concatenation's gradient."""
    parts = [site.y, *filter(_is_channel_slice, site.y.users)]
    sums = [(part, total) for part in parts for total in norms.channel_sums(part)]
    if not sums:
        return
    layer = site.layer()
    layer.derivative = layer.derivative or Derivative()
    name = "norm_bias_gradient" if layer.derivative.norm_groups else "bias_gradient"
    layer.derivative.bias_gradient |= name == "bias_gradient"
    site.restate(layer)
    for part, total in sums:
        vector = site.result(name)
        if part is not site.y:
            with layouts.in_place_of(total):
                vector = layouts.call(total.graph, aten.slice.Tensor, vector, 0, *part.args[2:])
        substitute(total, vector)
