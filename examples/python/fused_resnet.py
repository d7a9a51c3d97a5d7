"""A torchvision ResNet for inference, in which each convolution is one launch with all that
follows it: the batch norm is folded into its weights, and the residual and ReLU are fused."""

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

import kiln.torch


class FusedConv(nn.Module):
    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d, activation: str | None) -> None:
        super().__init__()
        self.folded = fuse_conv_bn_eval(conv, norm).requires_grad_(False)
        self.activation = activation

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        layer = self.folded
        return kiln.torch.conv(
            x,
            layer.weight,
            layer.bias,
            stride=layer.stride,
            padding=layer.padding,
            dilation=layer.dilation,
            groups=layer.groups,
            residual=residual,
            activation=self.activation,
        )


class FusedBlock(nn.Module):
    """From a BasicBlock or a Bottleneck."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        parts = dict(block.named_children())
        layers = [
            FusedConv(parts[f"conv{i}"], parts[f"bn{i}"], "relu")
            for i in (1, 2, 3)
            if f"conv{i}" in parts
        ]
        self.body, self.last = nn.Sequential(*layers[:-1]), layers[-1]
        down = parts.get("downsample")
        self.shortcut = FusedConv(down[0], down[1], None) if down else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.body(x), residual=self.shortcut(x))


def fuse(resnet: nn.Module) -> nn.Module:
    resnet.eval()
    stages = resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4
    return nn.Sequential(
        FusedConv(resnet.conv1, resnet.bn1, "relu"),
        resnet.maxpool,
        *(FusedBlock(block) for stage in stages for block in stage),
        resnet.avgpool,
        nn.Flatten(),
        resnet.fc,
    )


def main() -> None:
    import torchvision

    resnet = torchvision.models.resnet18().eval()
    fused = fuse(resnet)
    for model in (resnet, fused):
        model.to("cuda", torch.float16, memory_format=torch.channels_last)
    x = torch.randn(1, 3, 224, 224).to("cuda", torch.float16, memory_format=torch.channels_last)
    with torch.no_grad():
        kiln.torch.precompile(fused, x)
        ours, theirs = fused(x), resnet(x)
    print(f"largest logit {theirs.abs().max():.3f}, difference {(ours - theirs).abs().max():.4f}")


if __name__ == "__main__":
    main()
