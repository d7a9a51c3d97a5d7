"""Whole models on stock PyTorch and on Kiln, eager and compiled, in one run.

Each model and side has a process. They compile together, and take turns on the GPU. Stock PyTorch
has cuDNN's benchmark mode, and both sides have Inductor's freezing. Kiln's side has enable() and
Kiln's backend, untuned, as a user first meets them. Needs a GPU and timm, and for two models
diffusers.
"""

import argparse
import csv
import fcntl
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import report
import torch
from models import WORKLOADS, Workload
from torch import Tensor, nn

Row = dict[str, Any]
SIDES, MODES = ("stock", "kiln"), ("eager", "compiled")
PRODUCTS = re.compile(r"kiln|conv|[dw]grad|fprop|gemm|xmma|nvjet|cutlass", re.IGNORECASE)


@contextmanager
def gpu_turn(folder: Path) -> Iterator[None]:
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def measure(step: Callable[[], object]) -> Row:
    """wall_ms is a step as Python sees it. gpu_ms is the time in which a kernel runs, and conv_ms
    its part in convolutions and matrix products. peak_mb is the most that tensors held at once,
    weights included. launches has each kernel's name and microseconds."""
    walls = []
    for _ in range(6):
        torch.cuda.synchronize()
        begin = time.perf_counter()
        for _ in range(3):
            step()
        torch.cuda.synchronize()
        walls.append((time.perf_counter() - begin) / 3)
    torch.cuda.reset_peak_memory_stats()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    kernels = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    spent: dict[str, float] = {}
    edge, launches = 0, []
    for kernel in sorted(kernels, key=lambda e: e.time_range.end):  # dependent launches overlap
        own = kernel.time_range.end - max(edge, kernel.time_range.start)
        spent[kernel.name] = spent.get(kernel.name, 0) + own / 1e3
        launches.append((kernel.name, round(own, 2)))
        edge = kernel.time_range.end
    products = [n for n in spent if PRODUCTS.search(n) and not n.startswith("triton")]
    longest = sorted(spent, key=lambda name: -spent[name])[:6]
    return {
        "wall_ms": round(statistics.median(walls[1:]) * 1e3, 3),
        "gpu_ms": round(sum(spent.values()), 3),
        "conv_ms": round(sum(spent[name] for name in products), 3),
        "kernels": len(kernels),
        "peak_mb": round(torch.cuda.max_memory_allocated() / 2**20),
        "top": "; ".join(f"{spent[name]:.2f} {name[:90]}" for name in longest),
        "launches": launches,
    }


class Contestant:
    """One model on one side."""

    def __init__(self, work: Workload) -> None:
        torch.manual_seed(0)
        self.work = work
        self.model, self.x = work.build().cuda(), torch.randn(work.input, device="cuda")
        if work.channels_last:
            layout = torch.channels_last if self.x.dim() == 4 else torch.channels_last_3d
            self.model.to(memory_format=layout)
            self.x = self.x.contiguous(memory_format=layout)
        for layer in self.model.modules():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.momentum = 1.0
                layer.weight.data.clamp_(min=0.1)  # some start at zero, and would hide their branch
        self.first_filter = next(p for p in self.model.parameters() if p.dim() > 2)

    def step(self, model: nn.Module, autocast: bool = True) -> Tensor:
        """The output, or in training the first filter's gradient."""
        if not self.work.training:
            with torch.no_grad():
                return model(self.x)
        model.zero_grad()
        with torch.autocast("cuda", self.work.dtype, enabled=autocast):
            y = model(self.x)
        y.float().square().mean().backward()
        return self.first_filter.grad

    def find_f32_result(self) -> None:
        self.step(self.model, autocast=False)  # gives the batch norms their statistics
        self.expected = self.step(self.model.train(self.work.training), autocast=False).cpu()
        if not self.work.training:
            self.model, self.x = self.model.to(self.work.dtype), self.x.to(self.work.dtype)

    def check(self, model: nn.Module) -> Row:
        begin = time.perf_counter()
        error = (self.step(model).float().cpu() - self.expected).norm() / self.expected.norm()
        return {"first_s": round(time.perf_counter() - begin, 1), "error": f"{error:.1e}"}


def run_side(name: str, side: str, folder: Path) -> None:
    import torch._inductor.config

    modes, options = json.loads((folder / "settings").read_text())
    own = Contestant(WORKLOADS[name])
    forms, first = {"eager": own.model} if "eager" in modes else {}, {}
    with gpu_turn(folder):
        own.find_f32_result()
        if side == "stock":
            torch.backends.cudnn.benchmark = True
            first["eager"] = own.check(own.model)  # cuDNN times its kernels on a quiet GPU
    if side == "kiln":
        import kiln.torch

        kiln.torch.enable()
        first = {mode: own.check(form) for mode, form in forms.items()}
        torch.cuda.empty_cache()
    if "compiled" in modes:
        torch._inductor.config.freezing = True
        backend = {"backend": "kiln", "options": options} if side == "kiln" else {}
        forms["compiled"] = torch.compile(own.model, **backend)
        first["compiled"] = own.check(forms["compiled"])
    if side == "kiln":
        for _ in range(4):  # until every layer has its final kernel
            for mode, form in forms.items():
                first[mode]["error"] = own.check(form)["error"]
            kiln.torch.wait()
        (folder / f"{name}.txt").write_text(f"{name}\n{kiln.torch.report()}\n\n")
    torch.cuda.empty_cache()
    (folder / f"{name}.{side}.ready").touch()
    while not (folder / "ready").exists():
        time.sleep(0.2)
    with gpu_turn(folder):
        rows = [
            {"name": name, "side": side, "mode": mode, **first[mode]}
            | measure(lambda form=form: own.step(form))  # type: ignore[misc]
            for mode, form in forms.items()
        ]
    (folder / f"{name}.{side}.json").write_text(json.dumps(rows))


def race(names: list[str], sides: Sequence[str], folder: Path, seconds: float) -> list[Row]:
    deadline = time.time() + seconds
    cores = max(len(os.sched_getaffinity(0)) // (len(names) * len(sides)), 1)
    settings = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": str(cores), "OMP_NUM_THREADS": "1"}
    jobs = {
        f"{name}.{side}": subprocess.Popen(
            [sys.executable, __file__, "as-side", name, side, folder],
            env=settings | {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/{name}.{side}"},
        )
        for name in names
        for side in sides
    }

    def late() -> list[str]:
        running = [label for label, job in jobs.items() if job.poll() is None]
        return [label for label in running if not (folder / f"{label}.ready").exists()]

    while late() and time.time() < deadline:
        time.sleep(0.5)
    for label in late():
        print(label, "wasn't ready in time")
        jobs[label].kill()
    (folder / "ready").touch()
    for job in jobs.values():
        job.wait()
    return [row for file in sorted(folder.glob("*.json")) for row in json.loads(file.read_text())]


def summarise(names: list[str], rows: list[Row]) -> None:
    """Each measurement, and then stock's time over Kiln's."""
    for row in rows:
        print(*(f"{key}={value}" for key, value in row.items() if key != "top"))
    found = {(row["name"], row["side"], row["mode"]): row for row in rows}
    for mode in MODES:
        pairs = {n: [found.get((n, side, mode), {}) for side in SIDES] for n in names}
        if not (pairs := {name: pair for name, pair in pairs.items() if all(pair)}):
            continue
        print(f"\n{mode:20} stock ms   Kiln ms  by the clock  on the GPU")
        gains = []
        for name, (stock, ours) in pairs.items():
            gains.append(stock["wall_ms"] / ours["wall_ms"])
            print(
                f"{name:20} {stock['wall_ms']:8.2f} {ours['wall_ms']:9.2f} {gains[-1]:13.2f} "
                f"{stock['gpu_ms'] / ours['gpu_ms']:11.2f}"
            )
        print(f"{'geometric mean':39} {statistics.geometric_mean(gains):13.2f}")


def chart(names: list[str], rows: list[Row]) -> str:
    times = {(row["name"], row["side"]): row["gpu_ms"] for row in rows if row["mode"] == "compiled"}
    timed = [name for name in names if all((name, side) in times for side in SIDES)]
    heading = f"GPU time of torch.compile over backend='kiln' (PyTorch {torch.__version__})"
    bars = [(name, times[name, "stock"] / times[name, "kiln"]) for name in timed]
    return report.bar_chart(heading, bars, left=130)


def write_csv(path: Path | None, rows: list[Row]) -> None:
    if path and rows:
        with open(path, "w") as file:
            writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)


def main() -> int:
    if sys.argv[1:2] == ["as-side"]:
        run_side(sys.argv[2], sys.argv[3], Path(sys.argv[4]))
        return 0
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--side", choices=SIDES, help="only this one")
    parser.add_argument("--mode", choices=MODES, help="only this one")
    parser.add_argument("--options", type=json.loads, help="for Kiln's backend, as JSON")
    parser.add_argument("--precision", choices=["fp8"], help="the backend's option of that name")
    parser.add_argument("--profile", type=Path, help="where to write each launch's time, as CSV")
    parser.add_argument("--csv", type=Path, help="where to write every measurement")
    parser.add_argument("--report", type=Path, help="where to write who ran each layer")
    parser.add_argument("--chart", type=Path, help="where to draw the compiled speed-ups, as SVG")
    parser.add_argument("--seconds", type=float, default=400, help="how long compiling may take")
    options = parser.parse_intermixed_args()
    if unknown := set(options.names) - set(WORKLOADS):
        parser.error(f"there is no model {', '.join(sorted(unknown))}")
    names = options.names or [name for name, work in WORKLOADS.items() if work.by_default]
    sides = [options.side] if options.side else SIDES
    modes = [options.mode] if options.mode else MODES
    backend = options.options or {}
    if options.precision:
        backend["precision"] = options.precision
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "settings").write_text(json.dumps([modes, backend]))
        rows = race(names, sides, Path(folder), options.seconds)
        reports = [file.read_text() for file in sorted(Path(folder).glob("*.txt"))]
    if options.report:
        options.report.write_text("".join(reports))
    launches = [
        {key: row[key] for key in ("name", "side", "mode")} | {"us": us, "kernel": kernel}
        for row in rows
        for kernel, us in row.pop("launches")
    ]
    write_csv(options.profile, launches)
    write_csv(options.csv, rows)
    if options.chart:
        options.chart.write_text(chart(names, rows))
    summarise(names, rows)
    return 0 if len(rows) == len(names) * len(sides) * len(modes) else 1


if __name__ == "__main__":
    sys.exit(main())
