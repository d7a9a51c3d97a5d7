"""Checks training through the torch.compile backend against Inductor's.

Needs a GPU, torchvision and timm. Each run has a process, so that they all compile side by side.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import model_support as support
import torch
import torch.distributed as dist
from model_results import CLASSES, LOSS_GAP, noisy_batch
from model_support import verdict
from models import UNet3d
from torch import Tensor, nn

import kiln.torch

MODELS = "resnet50", "unet3d"
SIDES = "f32", "inductor", "kiln"
ERROR_RATIO = 1.5  # the most that a parameter's gradient may be from the f32 one, over stock's
DRIFT_RATIO = 2  # the same for the running statistics, which also drift with the weights
GRADIENT_BATCHES = 8  # one would be too noisy for a parameter of a few elements


def resnet(name: str) -> nn.Module:
    model = support.random_model(name, zero_init_residual=True)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.weight.data.clamp_(min=0.1)  # a zero would hide its branch's gradients
    return model


def learn(name: str, backend: str, options: argparse.Namespace) -> dict[str, Any]:
    """The backend "f32" is eager PyTorch with no 16-bit or TF32 arithmetic."""
    torch.manual_seed(0)
    model = resnet(name) if name == "resnet50" else UNet3d().to(support.DEVICE)
    patterns = nn.functional.interpolate(support.images(CLASSES, 2), options.size)
    in_bf16 = torch.backends.cudnn.allow_tf32 = backend != "f32"
    call: Any = torch.compile(model, backend=backend) if in_bf16 else model

    def step(number: int) -> Tensor:
        torch.manual_seed(number)
        if name == "resnet50":
            return support.loss_and_gradients(call, *noisy_batch(patterns, options.batch), in_bf16)
        x = torch.randn(2, 4, *[options.volume] * 3, device=support.DEVICE)
        return support.loss_and_gradients(call, x, x.argmax(1), in_bf16)

    gradients: dict[str, Any] = {key: [] for key, _ in model.named_parameters()}
    for number in range(GRADIENT_BATCHES):
        step(number)
        for key, parameter in model.named_parameters():
            gradients[key].append(parameter.grad)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-4), []
    for number in range(options.steps):
        losses.append(step(number))
        optimizer.step()
    return {
        "gradients": {key: torch.stack(each) for key, each in gradients.items()},
        "losses": torch.stack(losses),
        "buffers": dict(model.named_buffers()),
    }


def compare(name: str, exact: dict[str, Any], stock: dict[str, Any], ours: dict[str, Any]) -> bool:
    ratio, worst = max(
        (float((ours["gradients"][key] - f32).norm() / (stock["gradients"][key] - f32).norm()), key)
        for key, f32 in exact["gradients"].items()
    )
    finite = all(each.isfinite().all() for each in ours["gradients"].values())
    passed = verdict(
        finite and ratio <= ERROR_RATIO,
        f"{name}: a gradient's error is at most {ratio:.2f} times stock's, in {worst} "
        f"(limit {ERROR_RATIO})",
    )
    losses, theirs = ours["losses"], stock["losses"]
    gap, limit = float((losses - theirs).abs().max()), LOSS_GAP * float(theirs[0])
    passed &= verdict(
        gap <= limit < float(losses[0] - losses[-1]),
        f"{name}: in {len(losses)} steps the loss falls from {losses[0]:.3f} to {losses[-1]:.3f}, "
        f"within {gap:.4f} of stock's (limit {limit:.3f})",
    )
    for kind in ("running_mean", "running_var", "num_batches_tracked"):
        if keys := [key for key in exact["buffers"] if key.endswith(kind)]:
            f32, *sides = (
                torch.cat([side["buffers"][key].flatten() for key in keys])
                for side in (exact, stock, ours)
            )
            usual, drift = (support.relative_error(side, f32) for side in sides)
            passed &= verdict(
                drift <= DRIFT_RATIO * usual,
                f"{name}: {kind} ends {drift:.1e} from f32 training's, and stock's {usual:.1e}",
            )
    return passed


def sgd_steps(model: nn.Module, call: Any, steps: int, batch: int, size: int) -> None:  # noqa: ANN401
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, fused=True)
    x = support.images(batch, size)
    labels = torch.randint(CLASSES, (batch,), device=support.DEVICE)
    for _ in range(steps):
        support.loss_and_gradients(call, x, labels)
        optimizer.step()
    torch.cuda.synchronize()


def rate() -> None:
    """It is timed once standard input closes, when the other runs have ended."""
    model, steps, batch = resnet("resnet50"), 30, 256
    call = torch.compile(model, backend="kiln")
    sgd_steps(model, call, 3, batch, 224)
    torch.cuda.empty_cache()
    sys.stdin.read()
    sgd_steps(model, call, 3, batch, 224)
    begin = time.perf_counter()
    sgd_steps(model, call, steps, batch, 224)
    images = steps * batch / (time.perf_counter() - begin)
    print(f"      ResNet-50 with SGD at batch {batch}: {images:,.0f} images a second")


def weights(model: nn.Module) -> Tensor:
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()]).cpu()


def rank(options: argparse.Namespace) -> bool:
    dist.init_process_group("gloo")  # NCCL refuses ranks that share a GPU
    model = resnet("resnet18")
    first = weights(model)
    call = torch.compile(nn.parallel.DistributedDataParallel(model), backend="kiln")
    torch.manual_seed(dist.get_rank())
    sgd_steps(model, call, 5, options.batch // 2, options.size)
    own = weights(model)
    both = [torch.empty_like(own) for _ in range(2)]
    dist.all_gather(both, own)
    fused = sum("statistics" in each.fused for each in kiln.torch.report().fusions)
    agree, speaks = torch.equal(*both), dist.get_rank() == 0
    dist.destroy_process_group()
    passed = agree and fused > 0 and not torch.equal(own, first)
    figures = (
        f"two ranks of ResNet-18, {fused} norms fused: weights {'agree' if agree else 'differ'}"
    )
    return verdict(passed, figures) if speaks else passed


def run_all(folder: Path) -> bool:
    def start(*role: object, launcher: tuple[str, ...] = ()) -> subprocess.Popen[bytes]:
        command = [sys.executable, *launcher, __file__, *sys.argv[1:], "--role", *map(str, role)]
        settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        settings["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        return subprocess.Popen(command, stdin=subprocess.PIPE, env=settings | os.environ)

    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"
    timer = start("rate")
    ranks = start("rank", launcher=(*torchrun, "--local-addr=127.0.0.1"))
    learners = {name: [start("learn", name, side, folder) for side in SIDES] for name in MODELS}
    passed = True
    for name, jobs in learners.items():
        if any([job.wait() for job in jobs]):
            passed = verdict(False, f"{name} couldn't finish")
        else:
            passed &= compare(name, *(torch.load(folder / f"{name}.{side}") for side in SIDES))
    for job in (ranks, timer):
        job.communicate()
        passed &= job.returncode == 0
    return passed


def main() -> int:
    parser = support.make_parser(__doc__)
    parser.set_defaults(batch=32, size=128)
    parser.add_argument("--volume", type=int, default=64, help="the side of the U-Net's input")
    parser.add_argument("--steps", type=int, default=200, help="training steps")
    parser.add_argument("--role", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    match options.role:
        case ["learn", name, backend, folder]:
            torch.save(learn(name, backend, options), Path(folder, f"{name}.{backend}"))
        case ["rate"]:
            rate()
        case ["rank"]:
            return int(not rank(options))
        case _:
            with tempfile.TemporaryDirectory() as folder:
                return int(not run_all(Path(folder)))
    return 0


if __name__ == "__main__":
    sys.exit(main())
