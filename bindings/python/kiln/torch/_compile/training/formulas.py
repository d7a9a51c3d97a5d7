"""Batch, instance and group norm in training, as functions of each channel's moments.

These are traced into the graph. A vector is (C) for a batch norm, and otherwise (N, C).
"""

import torch
from torch import Tensor


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _axes(x: Tensor, per_image: bool) -> list[int]:
    return [*([] if per_image else [0]), *range(2, x.dim())]


def _over_pixels(vector: Tensor, x: Tensor) -> Tensor:
    return vector.reshape(*vector.shape, *[1] * (x.dim() - 2))


def _over_images(vector: Tensor) -> Tensor:
    return vector.sum(0) if vector.dim() == 2 else vector


def _group_mean(vector: Tensor, groups: int) -> Tensor:
    """Each channel gets its group's."""
    if groups == vector.shape[-1]:
        return vector
    grouped = vector.unflatten(-1, (groups, -1))
    return grouped.mean(-1, keepdim=True).expand_as(grouped).flatten(-2)


def _standardising(
    mean: Tensor, variance: Tensor, groups: int, epsilon: float
) -> tuple[Tensor, Tensor]:
    """The group's mean, and the reciprocal of its deviation."""
    centre = _group_mean(mean, groups)
    if centre is not mean:
        variance = _group_mean(variance + (mean - centre).square(), groups)
    return centre, (variance + epsilon).rsqrt()


def moments(raw: Tensor, per_image: bool) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(raw), _axes(raw, per_image), correction=0)
    return mean, variance


def coefficients(
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    epsilon: float,
) -> tuple[Tensor, Tensor]:
    centre, scale = _standardising(mean, variance, groups, epsilon)
    a = scale if weight is None else scale * weight
    return a, -a * centre if bias is None else bias - a * centre


def normalised(raw: Tensor, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    return (_wide(raw) * _over_pixels(a, raw) + _over_pixels(b, raw)).to(dtype)


def running(
    old_mean: Tensor,
    old_variance: Tensor,
    raw: Tensor,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
) -> list[Tensor]:
    """The running variance is of the unbiased estimates."""
    count = raw.numel() // mean.numel()
    pairs = (old_mean, mean), (old_variance, variance * (count / (count - 1)))
    return [(momentum * new.flatten() + (1 - momentum) * _wide(old)) for old, new in pairs]


def backward_vectors(
    gradient: Tensor,
    raw: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    groups: int,
    epsilon: float,
) -> tuple[Tensor, ...]:
    """What a Derivative gives: the parameters' gradients, p, q, r and the sum of raw's gradient."""
    axes, count = _axes(raw, mean.dim() == 2), raw.numel() // mean.numel()
    centre, scale = _standardising(mean, variance, groups, epsilon)
    total = _wide(gradient).sum(axes)
    moment = ((_wide(raw) - _over_pixels(mean, raw)) * gradient).sum(axes)
    moment = scale * (moment + (mean - centre) * total)
    gain = 1 if weight is None else weight
    p = scale * gain
    q = -scale.square() * _group_mean(moment * gain, groups) / count
    r = q * (mean - centre) - scale * _group_mean(total * gain, groups) / count
    return _over_images(moment), _over_images(total), p, q, r, _over_images(p * total + r * count)


def raw_gradient(
    gradient: Tensor, raw: Tensor, mean: Tensor, p: Tensor, q: Tensor, r: Tensor
) -> Tensor:
    mean, p, q, r = (_over_pixels(vector, raw) for vector in (mean, p, q, r))
    return (_wide(raw) - mean) * q + _wide(gradient) * p + r
