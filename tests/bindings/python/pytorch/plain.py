"""kiln::fused_convolution in plain PyTorch, and a way to run a rewritten graph with it."""

import re
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import aot_function
from torch._inductor.decomposition import select_decomp_table

from kiln.torch._compile.inductor import lowerings
from kiln.torch._compile.nodes import operation
from kiln.torch._compile.rewrite import KEPT_WHOLE, rewrite
from kiln.torch._fused import Layer, fused_convolution

aten = torch.ops.aten

ACTIVATIONS = {
    "identity": lambda v, _: v,
    "relu": lambda v, _: v.relu(),
    "clipped_relu": lambda v, top: v.clamp(0, top),
    "leaky_relu": F.leaky_relu,
    "elu": F.elu,
    "sigmoid": lambda v, _: v.sigmoid(),
    "tanh": lambda v, _: v.tanh(),
    "gelu": lambda v, _: F.gelu(v),
    "silu": lambda v, _: F.silu(v),
}
MATH = ["exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "sqrt", "rsqrt", "pow"]
CUDA = {name + "f": getattr(torch, name) for name in MATH}
CUDA |= {"fabsf": torch.abs, "__expf": torch.exp, "__fdividef": torch.div, "where": torch.where}


def evaluate(expression, **values):
    """Every conditional has brackets of its own, so it can be turned into a call."""
    text, opened = [], []
    for character in re.sub(r"(?<![\w.])(\d[\d.]*(e[+-]\d+)?)f", r"\1", expression):
        if character == "(":
            opened.append(len(text))
        elif character == ")":
            opened.pop()
        elif character == "?":
            text[opened[-1]] = "where("
        text.append("," if character in "?:" else character)
    return eval("".join(text), CUDA | values)


def activate(activation, v):
    if activation.name == "expression":
        return evaluate(activation.expression, v=v)
    return ACTIVATIONS[activation.name](v, activation.coefficient)


def along_channels(vector, x, default):
    if vector is None:
        return default
    assert vector.shape in (x.shape[:2], x.shape[1:2])
    return vector.float().reshape(-1, x.shape[1], *[1] * (x.dim() - 2))


def through_prologue(prologue, x):
    given = [each for each in (prologue.a, prologue.b) if each is not None]
    assert all(each.dtype == torch.float32 and each.shape == given[0].shape for each in given)
    a, b = along_channels(prologue.a, x, 1), along_channels(prologue.b, x, 0)
    if prologue.activation.name == "expression":
        return evaluate(prologue.activation.expression, x=x.float(), a=a, b=b).to(x.dtype)
    return activate(prologue.activation, a * x.float() + b).to(x.dtype)


def through_epilogue(epilogue, total, dtype):
    v = epilogue.alpha * along_channels(epilogue.scale, total, 1) * total
    v = v + epilogue.gamma * along_channels(epilogue.bias, total, 0)
    z = 0
    if epilogue.residual is not None:
        assert (epilogue.residual.shape, epilogue.residual.dtype) == (total.shape, dtype)
        z = epilogue.beta * epilogue.residual.float()
    if epilogue.residual_after_activation:
        return (activate(epilogue.activation, v) + z).to(dtype)
    return activate(epilogue.activation, v + z).to(dtype)


def convolve(layer):
    x = through_prologue(layer.prologue, layer.x) if layer.prologue else layer.x
    x, zeros = x.float(), [0] * (x.dim() - 2)
    for axis, times in enumerate(layer.upsample, 2):
        x = x.repeat_interleave(times, axis)
    if not layer.transposed:
        ends = zip(layer.pad_low[::-1], layer.pad_high[::-1], strict=True)
        mode = "constant" if layer.padding == "zeros" else layer.padding
        x = F.pad(x, [amount for pair in ends for amount in pair], mode)
    window = layer.stride, zeros, layer.dilation, layer.transposed, layer.output_padding or zeros
    total = aten.convolution(x, layer.weight.float(), None, *window, layer.groups)
    if layer.transposed:
        for axis, (low, high) in enumerate(zip(layer.pad_low, layer.pad_high, strict=True), 2):
            total = total.narrow(axis, low, total.shape[axis] - low - high)
    if scales := layer.quantization:
        assert not layer.prologue and not layer.second
        source = 1 if scales.source_scale is None else scales.source_scale
        total = total * (source * along_channels(scales.filter_scale, total, 1))
    return total


def normalise(norm, y, epsilon):
    v = y.float()
    if norm.norm == "l2":
        v = F.normalize(v, dim=1, eps=epsilon)
    else:
        v = v - v.mean(1, keepdim=True) if norm.norm == "layer" else v
        v = v * (v.square().mean(1, keepdim=True) + epsilon).rsqrt()
    v = v * along_channels(norm.weight, y, 1) + along_channels(norm.bias, y, 0)
    return ACTIVATIONS[norm.activation.name](v, norm.activation.coefficient).to(y.dtype)


def measure(statistics, y, epsilon):
    assert statistics.per == "image" and (statistics.weight is None) == (statistics.bias is None)
    variance, mean = torch.var_mean(y.float().flatten(2), 2, correction=0)
    if not statistics.norm_groups:
        return [mean, variance]
    groups = y.float().reshape(len(y), statistics.norm_groups, -1)
    spread, centre = (
        each.repeat_interleave(y.shape[1] // statistics.norm_groups, 1)
        for each in torch.var_mean(groups, 2, correction=0)
    )
    a = (spread + epsilon).rsqrt() * (1 if statistics.weight is None else statistics.weight)
    return [mean, variance, a, (0 if statistics.bias is None else statistics.bias) - centre * a]


def run_layer(tensors, options):
    layer = Layer.from_arguments(tensors, options)
    dtype = layer.quantization.dtype if layer.quantization else layer.x.dtype
    assert layer.weight.dtype == layer.x.dtype
    parts = filter(None, (layer.epilogue, layer.channel_norm, layer.statistics))
    vectors = [getattr(part, name, None) for part in parts for name in ("scale", "weight", "bias")]
    assert {each.dtype for each in vectors if each is not None} in (set(), {dtype}, {torch.float32})
    y = through_epilogue(layer.epilogue, convolve(layer), dtype)
    if layer.second:
        total = aten.convolution(
            y.float(), layer.second.weight.float(), None, [1], [0], [1], False, [0], 1
        )
        y = through_epilogue(layer.second.epilogue, total, dtype)
    results = [y]
    if layer.channel_norm:
        normalised = normalise(layer.channel_norm, y, layer.epsilon)
        results = [normalised] if layer.channel_norm.in_place else [y, normalised]
    return results + (measure(layer.statistics, y, layer.epsilon) if layer.statistics else [])


class Plain(torch.fx.Interpreter):
    """Strides are the backend's business, and not the rewrites'."""

    def call_function(self, target, args, kwargs):
        target = {fused_convolution: run_layer, aten.view.default: aten.reshape}.get(target, target)
        return target(*args, **kwargs)

    def run_node(self, node):
        result = super().run_node(node)
        if isinstance(result, torch.Tensor):
            assert (result.dtype, result.dim()) == (node.meta["val"].dtype, node.meta["val"].dim())
        return result


def always_gains(layer):
    """In place of the cost model, for `fp8`."""
    return 0 if layer.quantization else 1e9


def rewritten(function, dynamic=False, frozen=True, refusal=lambda node: None, fp8=None):
    """The function as the rewrites leave it. After a call it has `graph` and `notes`."""
    result = SimpleNamespace()

    def compiler(module, _):
        traced = set(module.graph.nodes)
        result.notes = rewrite(module.graph, refusal, frozen, fp8)
        module.graph.lint()
        # Inductor won't decompose what the rewrites add.
        for node in module.graph.nodes:
            assert node in traced or not operation(node) or node.target in lowerings, node
        result.graph = module.graph
        return lambda *inputs: Plain(module).run(*inputs)

    table = {key: value for key, value in select_decomp_table().items() if key not in KEPT_WHOLE}
    if dynamic:  # only Dynamo can keep some of the sizes constant
        backend = aot_autograd(fw_compiler=compiler, decompositions=table)
        result.call = torch.compile(function, backend=backend, fullgraph=True)
    else:
        result.call = aot_function(function, compiler, decompositions=table)
    return result
