"""The padding, upsampling and crops that a layer takes over. No kernel runs."""

import torch
import torch.nn.functional as F
from rewrites import conv, each_alone, fused, inputs


def wrapped(x):
    return torch.cat([x[..., -1:], x, x[..., :2]], -1)


BORDERS = [
    ("padding(zeros)", lambda x: F.pad(x, (0, 1, 2, 0))),
    ("padding(reflect)", lambda x: F.pad(x, (1, 2, 3, 0), "reflect")),
    ("padding(replicate)", lambda x: F.pad(x, (1, 2, 3, 0), "replicate")),
    ("padding(circular)", lambda x: F.pad(x, (1, 2, 3, 0), "circular")),
    ("padding(circular)", wrapped),
    ("padding(replicate)", lambda x: torch.cat([x[:, :, :1].repeat(1, 1, 2, 1), x], 2)),
    ("upsampling", lambda x: F.interpolate(x, scale_factor=2.0)),
    ("upsampling", lambda x: F.interpolate(x, scale_factor=(1, 3), mode="nearest-exact")),
    ("upsampling", lambda x: x.repeat_interleave(2, 2).repeat_interleave(3, 3)),
    ("prologue(relu), upsampling", lambda x: F.interpolate(x, scale_factor=2).relu()),
    ("prologue(sigmoid), padding(zeros)", lambda x: F.pad(x.sigmoid(), (1, 1))),
    (
        "prologue(tanh), upsampling, padding(reflect)",
        lambda x: F.pad(F.interpolate(x, scale_factor=2), (2, 1, 1, 3), "reflect").tanh(),
    ),
]


def test_padding_and_upsampling():
    names, cases = zip(*BORDERS, strict=True)
    assert each_alone(lambda f, x, w, *_: conv(f(x), w, padding=0), cases) == list(names)


def test_borders_that_the_library_lacks_stay():
    cases = [
        lambda x: F.pad(x, (1, 1)).sigmoid(),  # the border is no longer zero
        lambda x: F.pad(x, (1, 1), value=1.0),
        lambda x: F.pad(x, (-1, 1)),
        lambda x: F.pad(x, (1, 1, 0, 0), "reflect"),  # and then zeros
        lambda x: F.interpolate(x, scale_factor=1.5),
        lambda x: F.interpolate(F.pad(x, (1, 0)), scale_factor=2)[..., 1:].flip(3),
        lambda x: x.repeat(1, 1, 2, 1),
        lambda x: x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(2, 3),
    ]
    assert set(each_alone(lambda f, x, w, *_: conv(f(x), w), cases, left=None)) == {""}


def test_cropped_outputs():
    def function(x, w, *_):
        causal = conv(x, w, padding=2)[..., :-2].relu()
        return F.conv_transpose1d(causal, w, stride=2)[..., 1:-2].tanh()

    assert fused(function, inputs(9)) == ["padding(zeros), relu", "padding(zeros), tanh"]
