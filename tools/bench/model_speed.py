"""Times whole models on Kiln beside stock PyTorch. Needs a GPU and torchvision."""

import argparse
import copy
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import model_support as support
import peer
import torch
from model_support import verdict
from torch import nn
from torch.fx.experimental.optimization import fuse as fold_batch_norms

import kiln.torch

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples/python"))
import fused_resnet

ROUNDS, STEPS = 7, 10  # the sides take turns, so that drift touches them alike
COLD_SECONDS, WARM_SECONDS = 5, 0.3


def seconds(call: Callable[[], object], repeats: int = 1) -> tuple[float, float]:
    """For each call: until the GPU has finished, and until the host has."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    queued = time.perf_counter()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats, (queued - start) / repeats


def kernel_seconds(call: Callable[[], object]) -> float:
    """The sum of the kernels' own times, which a slow host doesn't add to."""
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities, acc_events=True) as profile:
        seconds(call)
    return float(sum(event.self_device_time_total for event in profile.key_averages())) / 1e6


def time_first_pass(batch: int, size: int) -> dict[str, float]:
    stock = support.random_model("resnet50").eval()
    model, x = support.on_kiln(stock), support.images(batch, size)
    with torch.no_grad(), support.in_bf16():
        # The stock model goes first, so that PyTorch's own start-up isn't counted as Kiln's.
        times = {
            name: seconds(partial(side, x))[0]
            for name, side in (("stock", stock), ("first", model), ("later", model))
        }
    return times | {"compiles": kiln.default_manager().statistics().compiles}


def first_pass(options: argparse.Namespace) -> bool:
    command = [sys.executable, __file__, "as-new-process", str(options.batch), str(options.size)]
    with tempfile.TemporaryDirectory() as cache:
        settings = os.environ | {"KILN_CACHE_DIR": cache}
        outputs = [subprocess.check_output(command, env=settings) for _ in range(2)]
    cold, warm = (json.loads(output.splitlines()[-1]) for output in outputs)
    extra = warm["first"] - warm["later"]
    return verdict(
        cold["first"] < COLD_SECONDS and cold["compiles"] > 0,
        f"resnet50's first pass, cold: {cold['first']:.2f} s with {cold['compiles']} compiles "
        f"(limit {COLD_SECONDS}); the stock model's took {cold['stock']:.2f} s",
    ) & verdict(
        extra < WARM_SECONDS and warm["compiles"] == 0,
        f"resnet50's first pass, warm: {extra:.3f} s more than the next, with {warm['compiles']} "
        f"compiles (limit {WARM_SECONDS})",
    )


def compare(what: str, theirs: list[float], ours: list[float], target: float) -> bool:
    stock, kilns = statistics.median(theirs), statistics.median(ours)
    return verdict(
        stock / kilns >= target,
        f"{what}: stock {stock * 1e3:.3f} ms, Kiln {kilns * 1e3:.3f} ms, "
        f"{stock / kilns:.3f} times as fast (target {target})",
    )


def inference(options: argparse.Namespace) -> bool:
    resnet = support.random_model("resnet50").eval()
    stock, model = (
        support.on_device(fold(copy.deepcopy(resnet)).half()).requires_grad_(False)
        for fold in (fold_batch_norms, fused_resnet.fuse)
    )
    x = support.images(1, options.size).half()
    if not options.tune:
        torch.backends.cudnn.benchmark = False
        kiln.torch.precompile(model, x)
    times: tuple[list[float], list[float]] = [], []
    results = []
    for _ in range(ROUNDS):
        for side, tune, samples in zip((stock, model), (True, options.tune), times, strict=True):
            torch.backends.cudnn.benchmark = tune
            results.append(side(x))
            samples.append(peer.time_calls([partial(side, x)], 10, 50, least=1) / 1e6)
    error = support.relative_error(results[-1], results[-2])
    same = verdict(error < 0.01, f"resnet50 in f16: the logits differ by {error:.1e} (limit 1e-2)")
    return compare("resnet50 at batch 1 in a graph", *times, 1.5) and same


def training(name: str, target: float, options: argparse.Namespace) -> bool:
    stock = support.random_model(name)
    x = support.images(options.batch, options.size)
    labels = torch.randint(1000, (options.batch,), device=support.DEVICE)

    def make_step(model: nn.Module, tune: bool) -> Callable[[], None]:
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

        def step() -> None:
            torch.backends.cudnn.benchmark = tune
            support.loss_and_gradients(model, x, labels)
            optimizer.step()

        return step

    steps = make_step(stock, True), make_step(support.on_kiln(stock), options.tune)
    first = [seconds(step)[0] for step in steps]
    times: tuple[list[float], list[float]] = [], []
    host: tuple[list[float], list[float]] = [], []
    for _ in range(ROUNDS):
        for side, step in enumerate(steps):
            host[side].append(seconds(step)[1])
            times[side].append(seconds(step, STEPS)[0])
    for side, label in enumerate(("stock", "Kiln")):
        print(
            f"      {label:5} first step {first[side]:.1f} s; then {min(host[side]) * 1e3:.1f} ms "
            f"on the host and {kernel_seconds(steps[side]) * 1e3:.1f} ms in kernels"
        )
    return compare(f"{name}'s training step at batch {options.batch}", *times, target)


def resnet50(options: argparse.Namespace) -> bool:
    return training("resnet50", 1.03, options)


def convnext(options: argparse.Namespace) -> bool:
    return training("convnext_tiny", 1.1, options)


def main() -> int:
    if sys.argv[1:2] == ["as-new-process"]:
        print(json.dumps(time_first_pass(*map(int, sys.argv[2:]))))
        return 0
    parser = support.make_parser(__doc__)
    parser.add_argument(
        "--untuned",
        dest="tune",
        action="store_false",
        help="keep benchmark mode for cuDNN alone, which spares the time to tune Kiln",
    )
    return support.run_checks(parser, [first_pass, inference, resnet50, convnext])


if __name__ == "__main__":
    sys.exit(main())
