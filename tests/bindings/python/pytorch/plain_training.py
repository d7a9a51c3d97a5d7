"""The operator's passes for training in plain PyTorch, and a backend that runs graphs with them."""

from types import SimpleNamespace
from unittest import mock

import plain
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

from kiln.torch._compile import backend, inductor, training, trust
from kiln.torch._fused import Layer, fused_convolution

aten = torch.ops.aten


def gradient_of(function, at, gradient):
    return torch.func.vjp(function, at)[1](gradient)[0]


def convolve(layer, shape):
    """A gradient is that of the plain forward pass."""
    x, weight = layer.x.float(), layer.weight.float()

    def run(x, weight, transposed=False):
        extra = layer.output_padding if transposed else [0]
        window = layer.stride, layer.pad_low, layer.dilation, transposed, extra, layer.groups
        return aten.convolution(x, weight, None, *window)

    if layer.filter_gradient:
        return gradient_of(lambda w: run(x, w), x.new_zeros(shape), weight)
    if shape and layer.transposed:
        return gradient_of(lambda source: run(source, weight), x.new_zeros(shape), x)
    return run(x, weight, layer.transposed)


def coefficients(raw, per_image, groups, epsilon, weight, bias=None):
    """The moments, a and b."""
    rows = raw.flatten(2) if per_image else raw.transpose(0, 1).flatten(1)
    variance, mean = torch.var_mean(rows, -1, correction=0)
    spread, centre = (
        each.repeat_interleave(raw.shape[1] // groups, -1)
        for each in torch.var_mean(rows.reshape(*rows.shape[:-2], groups, -1), -1, correction=0)
    )
    a = (spread + epsilon).rsqrt() * (1 if weight is None else weight)
    return mean, variance, a, (0 if bias is None else bias) - centre * a


def slope(derivative, y):
    name, coefficient = derivative.activation.name, derivative.activation.coefficient
    if derivative.activated is not None:
        v = derivative.activated.float()
        smooth = {"sigmoid": v * (1 - v), "tanh": 1 - v * v}
        smooth["elu"] = torch.where(v > 0, 1, v + (coefficient or 0))
        if name in smooth:
            return smooth[name]
        assert name in ("relu", "leaky_relu", "clipped_relu")
    elif name == "identity":
        return 1
    else:
        v = derivative.raw.float() * plain.along_channels(derivative.a, y, 1)
        v = v + plain.along_channels(derivative.b, y, 0)
    if name == "clipped_relu":
        return (v > 0) & (v < coefficient)
    return gradient_of(lambda v: plain.ACTIVATIONS[name](v, coefficient), v, torch.ones_like(v))


def norm_vectors(derivative, g, epsilon):
    """p, q and r follow from autograd's gradients of the moments."""
    raw, per_image = derivative.raw.float(), derivative.mean.dim() == 2
    weight = raw.new_ones(raw.shape[1]) if derivative.weight is None else derivative.weight.float()
    groups, count = derivative.norm_groups, raw.numel() // derivative.mean.numel()

    def normalise(mean, variance, weight, bias):
        grouped = [each.unflatten(-1, (groups, -1)) for each in (mean, variance)]
        centre = grouped[0].mean(-1, True).expand_as(grouped[0])
        spread = (grouped[1] + (grouped[0] - centre) ** 2).mean(-1, True).expand_as(centre)
        a = weight * (spread.flatten(-2) + epsilon).rsqrt()
        a, b = (plain.along_channels(v, raw, 0) for v in (a, bias - a * centre.flatten(-2)))
        return a * raw + b

    at = derivative.mean, derivative.variance, weight, torch.zeros_like(weight)
    mean, variance, *parameters = torch.func.vjp(normalise, *at)[1](g)
    p = coefficients(raw, per_image, groups, epsilon, weight)[2]
    return *parameters, p, 2 * variance / count, mean / count


def run_layer(tensors, options, shape):
    layer = Layer.from_arguments(tensors, options)
    dtype, statistics, derivative = layer.x.dtype, layer.statistics, layer.derivative
    assert layer.weight.dtype == dtype
    total = convolve(layer, shape)
    y = total if layer.wide else plain.through_epilogue(layer.epilogue, total, dtype)
    results = []
    if statistics:
        vectors = layer.epilogue.bias, statistics.weight, statistics.bias
        assert len({vector.dtype for vector in vectors if vector is not None}) <= 1
        norm = statistics.per == "image", statistics.norm_groups, layer.epsilon
        results += coefficients(y.float(), *norm, *vectors[1:])
    if derivative:
        y = (y.float() * slope(derivative, y)).to(dtype)
        g = y.float()
        if derivative.norm_groups:
            results += norm_vectors(derivative, g, layer.epsilon)
            mean, p, q, r = (plain.along_channels(v, y, 0) for v in (derivative.mean, *results[2:]))
            g = p * g + q * (derivative.raw - mean) + r
        results += [g.transpose(0, 1).flatten(1).sum(1)] * derivative.bias_gradient
    order = 0, *range(2, y.dim()), 1
    return [torch.empty_permuted(y.shape, order, dtype=y.dtype, device=y.device).copy_(y), *results]


class Plain(plain.Plain):
    def call_function(self, target, args, kwargs):
        if target is fused_convolution:
            return run_layer(*args)
        return super().call_function(target, args, kwargs)


def rewritten(model, dynamic=False):
    """The model as the backend would give it to Inductor. It gains `notes` and `graphs`."""
    result = SimpleNamespace(notes=[], graphs=[])

    def partition(module, inputs, **options):
        compilation = backend._Compilation(frozen=False, fp8=False)
        with mock.patch.object(trust, "_doubt", return_value=""):
            compilation.fuse(module.graph)
        module.graph.lint()
        result.notes += compilation.notes
        return min_cut_rematerialization_partition(module, inputs, **options)

    def compiler(module, _):
        for node in module.graph.nodes:
            assert not inductor.is_aten(node) or node.target in inductor.lowerings, node
        result.graphs.append(module.graph)

        def run(inputs):
            return Plain(module).run(*inputs)

        run._boxed_call = True
        return run

    interpret = aot_autograd(
        fw_compiler=compiler,
        partition_fn=partition,
        decompositions=inductor.Decompositions(list(map(str, training.KEPT_WHOLE))),
        keep_inference_input_mutations=True,
    )
    result.call = torch.compile(model, backend=interpret, dynamic=dynamic)
    return result
