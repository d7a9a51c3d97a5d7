"""Checks that whole models give cuDNN's results on Kiln. Needs a GPU, torchvision and timm."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import model_support as support
import timm
import timm.data
import torch
import torch.distributed as dist
from model_support import verdict
from PIL import Image
from torch import Tensor, nn

import kiln

CLASSES = 16  # in the made-up training set
LOSS_GAP = 0.02  # the most that two losses may differ, as a share of the first loss
# The most that a gradient's error may be, over cuDNN's. Both are rounding noise, and vary by layer.
ERROR_RATIO = 3
RANKS = 4


def photo(options: argparse.Namespace) -> bool:
    if options.photo is None:
        return verdict(False, "photo: name a photograph with --photo")
    source = {"file": str(options.weights)} if options.weights else None
    stock = timm.create_model("resnet18.a1_in1k", pretrained=True, pretrained_cfg_overlay=source)
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(stock))
    x = prepare(Image.open(options.photo).convert("RGB"))[None].to(support.DEVICE)
    stock = support.on_device(stock.eval())
    with torch.no_grad():
        theirs, ours = (model(x)[0].softmax(0).topk(5) for model in (stock, support.on_kiln(stock)))
    describe = timm.data.ImageNetInfo().index_to_description
    for side, best in (("cuDNN", theirs), ("Kiln", ours)):
        pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
        print(
            f"      {side:5}", ", ".join(f"{describe(i).split(',')[0]} {p:.4f}" for i, p in pairs)
        )
    # Rounding may swap two classes that are all but tied.
    same = set(ours.indices.tolist()) == set(theirs.indices.tolist())
    gap = float((ours.values - theirs.values).abs().max())
    return verdict(
        same and gap < 0.01,
        f"ResNet-18's top five classes {'agree' if same else 'differ'}, with probabilities up to "
        f"{gap:.1e} apart (limit 1e-2)",
    )


def noisy_batch(patterns: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Images that show their class's pattern, so that there is something to learn."""
    labels = torch.randint(CLASSES, (count,), device=support.DEVICE)
    return support.images(count, patterns.shape[-1]).add_(patterns[labels]), labels


def train(model: nn.Module, patterns: Tensor, options: argparse.Namespace) -> Tensor:
    torch.manual_seed(1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    history = []
    for _ in range(options.steps):
        history.append(support.loss_and_gradients(model, *noisy_batch(patterns, options.batch)))
        optimizer.step()
    return torch.stack(history)


def error_ratios(ours: nn.Module, stock: nn.Module, x: Tensor, labels: Tensor) -> Tensor:
    """For each filter, how far Kiln's bf16 gradient is from an f32 one, over how far cuDNN's is."""

    def gradients(model: nn.Module, bf16: bool) -> list[Tensor]:
        support.loss_and_gradients(model, x, labels, bf16)
        return [layer.weight.grad for layer in model.modules() if isinstance(layer, nn.Conv2d)]

    ours.load_state_dict(stock.state_dict())
    layers = zip(
        gradients(ours, True), gradients(stock, True), gradients(stock, False), strict=True
    )
    return torch.stack([(a - exact).norm() / (b - exact).norm() for a, b, exact in layers])


def losses(options: argparse.Namespace) -> bool:
    passed = True
    for name, settings in (
        ("resnet50", {"zero_init_residual": True}),
        ("convnext_tiny", {"stochastic_depth_prob": 0}),
    ):
        stock = support.random_model(name, **settings)
        model = support.on_kiln(stock)
        patterns = nn.functional.interpolate(support.images(CLASSES, 2), options.size)
        theirs, ours = train(stock, patterns, options), train(model, patterns, options)
        for side, history in (("cuDNN", theirs), ("Kiln", ours)):
            shown = [*history[:-1:5].tolist(), float(history[-1])]
            print(f"      {side:5}", *(f"{loss:.3f}" for loss in shown))
        gap, limit = float((ours - theirs).abs().max()), LOSS_GAP * float(theirs[0])
        passed &= verdict(
            gap <= limit < float(ours[0] - ours[-1]),
            f"{name}: over {options.steps} steps the losses differ by {gap:.4f} at most, and fall "
            f"by {float(ours[0] - ours[-1]):.3f} (under and over {limit:.3f})",
        )
        # The last layer alone could bring the loss down. Wrong labels keep the gradients large.
        x, labels = noisy_batch(patterns, options.batch)
        worst = float(error_ratios(model, stock, x, (labels + 1) % CLASSES).max())
        passed &= verdict(
            worst <= ERROR_RATIO,
            f"{name}: a filter gradient's error is {worst:.2f} times cuDNN's at most "
            f"(limit {ERROR_RATIO})",
        )
    return passed


def run_rank(folder: Path, batch: int, size: int) -> None:
    dist.init_process_group("gloo")  # NCCL refuses ranks that share a GPU
    model = nn.parallel.DistributedDataParallel(support.on_kiln(support.random_model("resnet18")))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.manual_seed(dist.get_rank())
    for _ in range(2):
        labels = torch.randint(CLASSES, (batch,), device=support.DEVICE)
        support.loss_and_gradients(model, support.images(batch, size), labels)
        optimizer.step()
    total = sum(float(parameter.detach().double().sum()) for parameter in model.parameters())
    result = kiln.default_manager().statistics()._asdict() | {"weights": total}
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


def ranks(options: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
        torchrun += "--standalone", "--local-addr=127.0.0.1"
        sizes = max(options.batch // RANKS, 2), options.size
        settings = {"KILN_CACHE_DIR": f"{folder}/cache", "GLOO_SOCKET_IFNAME": "lo"}
        subprocess.run(
            [*torchrun, __file__, "as-rank", folder, *map(str, sizes)],
            env=os.environ | settings,
            check=True,
            timeout=options.timeout,
        )
        results = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(RANKS)]
    compiles = [result["compiles"] for result in results]
    # A process gets each kernel once, from the compiler or from the disk.
    kernels = max(result["compiles"] + result["disk_hits"] for result in results)
    agree = all(result["weights"] == results[0]["weights"] for result in results)
    return verdict(
        0 < sum(compiles) == kernels and agree,
        f"{RANKS} ranks of ResNet-18 need {kernels} kernels and compile "
        f"{' + '.join(map(str, compiles))}; their weights {'agree' if agree else 'differ'}",
    )


def main() -> int:
    if sys.argv[1:2] == ["as-rank"]:
        run_rank(Path(sys.argv[2]), *map(int, sys.argv[3:]))
        return 0
    parser = support.make_parser(__doc__)
    add = parser.add_argument
    add("--photo", type=Path, help="the photograph to classify")
    add("--weights", type=Path, help="timm/resnet18.a1_in1k's file; by default, from the hub")
    add("--steps", type=int, default=50, help="training steps")
    add("--timeout", type=float, default=120, help="seconds to wait for the ranks")
    return support.run_checks(parser, [photo, losses, ranks])


if __name__ == "__main__":
    sys.exit(main())
