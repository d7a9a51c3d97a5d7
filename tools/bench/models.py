"""Whole-model workloads, in plain PyTorch as their users write them. Weights are random."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Factory = Callable[..., nn.Module]


class Workload(NamedTuple):
    build: Callable[[], nn.Module]
    input: tuple[int, ...]
    dtype: torch.dtype  # the model's for inference; autocast's for training
    training: bool = False
    channels_last: bool = True
    by_default: bool = True  # or else it runs only when it is named


def library(name: str) -> Factory:
    def build() -> nn.Module:
        import timm

        return timm.create_model(name)

    return build


class Residual(nn.Module):
    """Twice: norm, SiLU, convolution."""

    def __init__(self, c: int, k: int, norm: Factory, conv: Factory) -> None:
        super().__init__()
        self.body = nn.Sequential(
            norm(c), nn.SiLU(), conv(c, k, 3), norm(k), nn.SiLU(), conv(k, k, 3)
        )
        self.skip = conv(c, k, 1) if c != k else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.skip(x) + self.body(x)


def image_vae() -> nn.Module:
    """A latent-diffusion decoder, without its one attention layer."""
    norm = partial(nn.GroupNorm, 32, eps=1e-6)

    def conv(c: int, k: int, size: int) -> nn.Module:
        return nn.Conv2d(c, k, size, padding=size // 2)

    layers, c = [conv(16, 512, 3), *(Residual(512, 512, norm, conv) for _ in range(2))], 512
    for level, k in enumerate((512, 512, 256, 128)):
        layers += [Residual(c if i == 0 else k, k, norm, conv) for i in range(3)]
        layers += [nn.Upsample(scale_factor=2.0), conv(k, k, 3)] if level < 3 else []
        c = k
    return nn.Sequential(*layers, norm(c), nn.SiLU(), conv(c, 3, 3))


class CausalConv3d(nn.Conv3d):
    def forward(self, x: Tensor) -> Tensor:
        t, h, w = self.kernel_size
        return super().forward(F.pad(x, (w // 2, w // 2, h // 2, h // 2, t - 1, 0)))


class ChannelRmsNorm(nn.Module):
    def __init__(self, c: int) -> None:
        super().__init__()
        self.gain, self.scale = nn.Parameter(torch.ones(1, c, 1, 1, 1)), c**0.5

    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=1) * self.scale * self.gain


def video_vae() -> nn.Module:
    """A causal video decoder with Wan 2.1's widths, without attention or a frame cache."""
    block = partial(Residual, norm=ChannelRmsNorm, conv=CausalConv3d)
    layers, c = [CausalConv3d(16, 384, 3), block(384, 384), block(384, 384)], 384
    for k, frames in ((384, 2.0), (384, 2.0), (192, 1.0), (96, None)):
        layers += [block(c if i == 0 else k, k) for i in range(3)]
        c = k // 2 if frames else k
        if frames:
            layers += [
                nn.Upsample(scale_factor=(frames, 2.0, 2.0)),
                nn.Conv3d(k, c, (1, 3, 3), padding=(0, 1, 1)),
            ]
    return nn.Sequential(*layers, ChannelRmsNorm(c), nn.SiLU(), CausalConv3d(c, 3, 3))


class DilatedStack(nn.Module):
    def __init__(self, c: int, taps: int) -> None:
        super().__init__()

        def conv(d: int) -> nn.Module:
            return nn.Conv1d(c, c, taps, dilation=d, padding=d * (taps - 1) // 2)

        self.pairs = nn.ModuleList(
            nn.Sequential(nn.LeakyReLU(0.1), conv(d), nn.LeakyReLU(0.1), conv(1)) for d in (1, 3, 5)
        )

    def forward(self, x: Tensor) -> Tensor:
        for pair in self.pairs:
            x = x + pair(x)
        return x


class Mean(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return sum(branch(x) for branch in self) / len(self)


def vocoder() -> nn.Module:
    """A generator with HiFi-GAN V1's sizes."""
    layers, c = [nn.Conv1d(80, 512, 7, padding=3)], 512
    for rate in (8, 8, 2, 2):
        layers += [nn.LeakyReLU(0.1), nn.ConvTranspose1d(c, c // 2, 2 * rate, rate, rate // 2)]
        c //= 2
        layers += [Mean(DilatedStack(c, taps) for taps in (3, 7, 11))]
    return nn.Sequential(*layers, nn.LeakyReLU(), nn.Conv1d(c, 1, 7, padding=3), nn.Tanh())


class UNet3d(nn.Module):
    """With nnU-Net's usual widths."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 320, 320)) -> None:
        super().__init__()

        def unit(c: int, k: int, s: int) -> list[nn.Module]:
            conv = nn.Conv3d(c, k, 3, s, 1)
            return [conv, nn.InstanceNorm3d(k, affine=True), nn.LeakyReLU(inplace=True)]

        def stage(c: int, k: int, s: int = 1) -> nn.Module:
            return nn.Sequential(*unit(c, k, s), *unit(k, k, 1))

        steps = list(pairwise(widths))
        self.down = nn.ModuleList([stage(4, widths[0]), *(stage(c, k, 2) for c, k in steps)])
        self.grow = nn.ModuleList(nn.ConvTranspose3d(k, c, 2, 2) for c, k in reversed(steps))
        self.up = nn.ModuleList(stage(2 * c, c) for c, _ in reversed(steps))
        self.head = nn.Conv3d(widths[0], 4, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for stage in self.down:
            x = stage(x)
            skips.append(x)
        for grow, stage, skip in zip(self.grow, self.up, reversed(skips[:-1]), strict=True):
            x = stage(torch.cat([grow(x), skip], 1))
        return self.head(x)


def conv_bn_silu(c: int, k: int, size: int = 1, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(c, k, size, stride, size // 2, bias=False),
        nn.BatchNorm2d(k),
        nn.SiLU(inplace=True),
    )


class SplitStage(nn.Module):
    def __init__(self, c: int, depth: int) -> None:
        super().__init__()
        half = c // 2
        self.enter, self.leave = conv_bn_silu(c, c), conv_bn_silu((2 + depth) * half, c)
        self.steps = nn.ModuleList(
            nn.Sequential(conv_bn_silu(half, half, 3), conv_bn_silu(half, half, 3))
            for _ in range(depth)
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.enter(x).chunk(2, 1))
        for step in self.steps:
            parts.append(parts[-1] + step(parts[-1]))
        return self.leave(torch.cat(parts, 1))


def detector() -> nn.Module:
    """The backbone of a mid-sized one-stage detector."""
    layers, c = [conv_bn_silu(3, 48, 3, 2)], 48
    for k, depth in ((96, 2), (192, 4), (384, 4), (576, 2)):
        layers += [conv_bn_silu(c, k, 3, 2), SplitStage(k, depth)]
        c = k
    return nn.Sequential(*layers)


class Decoder(nn.Module):
    """One of diffusers' autoencoders, from its configuration."""

    def __init__(self, name: str, **config: object) -> None:
        super().__init__()
        import diffusers

        self.autoencoder = getattr(diffusers, name)(**config)

    def forward(self, latents: Tensor) -> Tensor:
        return self.autoencoder.decode(latents, return_dict=False)[0]


def diffusers_image() -> nn.Module:
    """As in FLUX.1 and Stable Diffusion 3."""
    return Decoder(
        "AutoencoderKL",
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
        latent_channels=16,
        use_quant_conv=False,
        use_post_quant_conv=False,
    )


WORKLOADS = {
    "resnet50_latency": Workload(library("resnet50"), (1, 3, 224, 224), torch.half),
    "resnet50_infer": Workload(library("resnet50"), (64, 3, 224, 224), torch.half),
    "efficientnet_infer": Workload(library("tf_efficientnet_b0"), (64, 3, 224, 224), torch.half),
    "detector_infer": Workload(detector, (16, 3, 640, 640), torch.half),
    "image_vae": Workload(image_vae, (1, 16, 128, 128), torch.bfloat16),
    "video_vae": Workload(video_vae, (1, 16, 2, 60, 104), torch.bfloat16),
    "vocoder": Workload(vocoder, (8, 80, 512), torch.half, channels_last=False),
    "resnet50_train": Workload(
        library("resnet50"), (128, 3, 224, 224), torch.bfloat16, training=True
    ),
    "convnext_train": Workload(
        library("convnext_tiny"), (64, 3, 224, 224), torch.bfloat16, training=True
    ),
    "unet3d_train": Workload(
        UNet3d, (2, 4, 128, 128, 128), torch.bfloat16, training=True, channels_last=False
    ),
    "diffusers_image": Workload(
        diffusers_image, (1, 16, 128, 128), torch.bfloat16, by_default=False
    ),
    "diffusers_video": Workload(
        partial(Decoder, "AutoencoderKLWan"),
        (1, 16, 2, 60, 104),
        torch.bfloat16,
        channels_last=False,
        by_default=False,
    ),
}
