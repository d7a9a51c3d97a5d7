#!/usr/bin/env python3
"""Times the 8-bit rows of workloads/quantized.csv beside their 16-bit forms and cuDNN's own.

It writes results.json and table.md. cuDNN needs PyTorch and the wheel nvidia-cudnn-frontend.
"""

from __future__ import annotations

import argparse
import csv
import json
import multiprocessing
import statistics
import subprocess
import sys
from concurrent.futures import Future, ProcessPoolExecutor, wait
from functools import cache
from pathlib import Path
from typing import Any

import report
from report import Json

ROOT = Path(__file__).resolve().parents[2]
TABLE = ROOT / "tools/bench/workloads/quantized.csv"
SUITES = ("fp8", "int8")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=ROOT / "build/quantized", help="the folder for the results")
    add("--bin", type=Path, default=ROOT / "build/bin", help="the folder of Kiln's programs")
    add("--candidates", type=int, default=12, help="how many Kiln times for each row; 0 for all")
    add("--untuned", action="store_true", help="time only the cost model's choices")
    add("--peer-jobs", type=int, default=8, help="processes for cuDNN; 0 leaves it out")
    add("--peer-seconds", type=float, default=60, help="for building one layer's cuDNN plans")
    return parser.parse_args()


def read_layers() -> dict[str, Json]:
    """The 8-bit rows by name, with the keys that the peer takes."""
    layers = {}
    for row in csv.DictReader(line for line in TABLE.read_text().splitlines() if line[0] != "#"):
        if row["suite"] not in SUITES:
            continue
        rank = row["input"].count("x") + 1
        axes = {
            key: ([int(size) for size in row[key].split("x")] * rank)[:rank]
            for key in ("input", "filter", "stride", "pad", "dilation")
        }
        layers[row["name"]] = {
            "input": [int(row["n"]), int(row["c"]), *axes["input"]],
            "weight": [int(row["k"]), int(row["c"]), *axes["filter"]],
            "stride": axes["stride"],
            "dilation": axes["dilation"],
            "pad_low": axes["pad"],
            "pad_high": axes["pad"],
            "dtype": row["dtype"],
            "output_dtype": row["output_dtype"],
        }
    return layers


@cache
def searches() -> dict[str, Any]:
    """A worker's plans, which can't leave its process."""
    return {}


def build_in_worker(name: str, layer: Json, seconds: float) -> None:
    import quantized_peer

    searches()[name] = quantized_peer.build(layer, seconds)


def time_in_worker(name: str) -> Json:
    import quantized_peer

    return quantized_peer.time_best(searches().pop(name)) | {"library": quantized_peer.version()}


class Peer:
    """cuDNN compiles many plans, so its processes build side by side, and then time in turns."""

    def __init__(self, jobs: int, seconds: float) -> None:
        context = multiprocessing.get_context("spawn")
        self.workers = [ProcessPoolExecutor(1, context) for _ in range(jobs)]
        self.builds: dict[str, tuple[ProcessPoolExecutor, Future[None]]] = {}
        for position, (name, layer) in enumerate(read_layers().items() if jobs else ()):
            worker = self.workers[position % jobs]
            self.builds[name] = worker, worker.submit(build_in_worker, name, layer, seconds)

    def wait(self) -> None:
        wait([build for _, build in self.builds.values()])

    def time(self, name: str) -> Json:
        worker, build = self.builds[name]
        try:
            build.result()
            return worker.submit(time_in_worker, name).result()
        except Exception as error:  # whatever a worker raised, or its death
            return {"refusals": {"all": f"{type(error).__name__}: {error}"}}


def checked_us(row: Json | None, key: str = "us") -> float | None:
    return row.get(key) if row and row["status"] == "ok" else None


def ratio(slower: float | None, faster: float | None) -> float | None:
    return slower / faster if slower and faster else None


def mean_of(ratios: list[float | None]) -> str:
    known = [value for value in ratios if value]
    if not known:
        return ""
    return f"{statistics.geometric_mean(known):.2f} ({len(known)} of {len(ratios)})"


def markdown(rows: list[Json]) -> str:
    """A row whose result was wrong has no time here, and counts for no mean."""
    wide = {row["name"]: row for row in rows if row["suite"] not in SUITES}
    lines: list[list[object]] = []
    ratios: dict[str, list[list[float | None]]] = {}
    for row in (row for row in rows if row["suite"] in SUITES):
        twin, theirs = wide.get(row["name"]), row.get("peer", {}).get("us")
        us, untuned = checked_us(row), checked_us(row, "untuned_us")
        gains = [ratio(checked_us(twin), us), ratio(theirs, us)]
        untuned_gains = [ratio(checked_us(twin, "untuned_us"), untuned), ratio(theirs, untuned)]
        ratios.setdefault(row["suite"], []).append(gains + untuned_gains)
        times = [checked_us(twin), theirs, us, untuned]
        note = row["kernel"] if us else f"{row['status']}: {row.get('message', '')}"
        plans = (
            "{tried} of {listed}".format(**row["peer"]) if "tried" in row.get("peer", {}) else ""
        )
        lines.append([f"{row['suite']}/{row['name']}", *times, *gains, plans, note])
    means: list[list[object]] = [
        [suite, *(mean_of(list(column)) for column in zip(*values, strict=True))]
        for suite, values in ratios.items()
    ]
    over = ["Over 16 bits", "Over cuDNN"]
    summary = report.table(["Geometric mean", *over, *(f"{text}, untuned" for text in over)], means)
    heading = [
        "Layer (us)",
        "16 bits",
        "cuDNN",
        "8 bits",
        "Untuned",
        *over,
        "cuDNN's plans",
        "Kernel",
    ]
    return f"{summary}\n{report.table(heading, lines)}"


def measure(options: argparse.Namespace, peer: Peer) -> int:
    """Times Kiln and then cuDNN, and keeps the files whole after each row."""
    options.out.mkdir(parents=True, exist_ok=True)
    saved = options.out / "kiln.json"
    saved.unlink(missing_ok=True)
    tuning = [] if options.untuned else ["--tune", "--candidates", str(options.candidates)]
    command = [options.bin / "kiln", "bench", TABLE, *tuning, "--save", saved]
    status = subprocess.run(command).returncode
    if not saved.exists():
        return status or 1
    results = json.loads(saved.read_text())
    for row in results["rows"]:
        if row["suite"] in SUITES and peer.builds:
            row["peer"] = peer.time(row["name"])
        (options.out / "results.json").write_text(json.dumps(results))
        (options.out / "table.md").write_text(markdown(results["rows"]))
    print(f"\n{markdown(results['rows'])}\nresults.json in {options.out} says what cuDNN refused")
    return status


def main() -> int:
    options = parse_arguments()
    peer = Peer(options.peer_jobs, options.peer_seconds)
    peer.wait()
    return measure(options, peer)


if __name__ == "__main__":
    sys.exit(main())
