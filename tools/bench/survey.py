#!/usr/bin/env python3
"""Looks for layers of real models on which Kiln's untuned choice is slower than cuDNN."""

from __future__ import annotations

import argparse
import itertools
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from time import monotonic

import report
import survey_table as tables
from report import Json
from survey_table import Pass

ROOT = Path(__file__).resolve().parents[2]
LAYERS = ROOT / "tools/bench/workloads/layers.csv"
LIBRARIES = "torchvision", "timm", "torchaudio", "transformers"
LAUNCH_US = 2  # counts towards the floor, or the ranking would hold only tiny layers
FIRST_CALLS_SHARE = 0.75  # of --seconds; the rest is for timing
TABLE_PASSES = 50_000  # a workload table's size is limited


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--layers", type=Path, default=LAYERS, help="the collected layers")
    parser.add_argument("--bin", type=Path, default=ROOT / "build/bin", help="Kiln's programs")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 12), help="processes")
    commands = parser.add_subparsers(required=True)

    command = commands.add_parser("collect", help="add the layers of models to --layers")
    command.add_argument("--library", choices=LIBRARIES, action="append", help="all by default")
    command.set_defaults(run=collect)

    command = commands.add_parser("pick", help="write a table of passes; needs no GPU")
    command.add_argument("table", type=Path)
    command.add_argument("--worst", type=int, default=0, help="how many, by estimate over floor")
    command.add_argument("--among", type=int, help="rank only this many, at random")
    command.add_argument("--sample", type=int, default=0, help="how many of the rest, at random")
    command.add_argument("--seed", type=int, default=1)
    command.add_argument("--device", default="h100", help="the GPU to estimate for")
    command.set_defaults(run=pick)

    command = commands.add_parser("time", help="check and time tables beside cuDNN")
    command.add_argument("tables", type=Path, nargs="+")
    command.add_argument("--out", type=Path, default=ROOT / "build/survey", help="for the results")
    command.add_argument(
        "--seconds", type=float, default=math.inf, help="drop the passes that cuDNN hasn't reached"
    )
    command.set_defaults(run=time)
    return parser.parse_args()


def collect(options: argparse.Namespace) -> int:
    import survey_collect

    layers = tables.read_layers(options.layers) if options.layers.exists() else {}
    for library in options.library or LIBRARIES:
        for model, found, batch in survey_collect.collect(library, options.jobs):
            for layer in found:
                layers.setdefault(layer, tables.Origin(library, model, batch))
            print(f"{library}/{model}: {len(found)} layers, {len(layers)} distinct so far")
        tables.write_layers(options.layers, layers)
    return 0


def estimates(passes: list[Pass], options: argparse.Namespace) -> list[tuple[float, str]]:
    """The estimated microseconds and the name of each untuned choice."""
    lines: list[str] = []
    with tempfile.NamedTemporaryFile(suffix=".csv") as table:
        for first in range(0, len(passes), TABLE_PASSES):
            tables.write_passes(Path(table.name), passes[first : first + TABLE_PASSES])
            command = [options.bin / "bench_conv_plans", "estimate", table.name, options.device]
            lines += subprocess.check_output(command, text=True).splitlines()
    return [(float(us), kernel) for us, kernel in map(str.split, lines)]


def describe(each: Pass) -> str:
    return ",".join(map(str, each.cells()))


def pick(options: argparse.Namespace) -> int:
    passes = tables.passes_of(tables.read_layers(options.layers))
    random.Random(options.seed).shuffle(passes)
    pool = passes[: options.among] if options.worst else []
    ranked = [
        (us / (each.floor_us() + LAUNCH_US), us, kernel, each)
        for each, (us, kernel) in zip(pool, estimates(pool, options), strict=True)
    ]
    # One pass of each layer, or a few layers would fill the list.
    worst: dict[object, Pass] = {}
    for ratio, us, kernel, each in sorted(ranked, reverse=True):
        if len(worst) < options.worst and worst.setdefault(each.layer[1:], each) is each:
            print(f"{ratio:6.1f} times the floor {us:10.1f} us  {describe(each)}  {kernel}")
    taken = set(worst.values())
    sample = [each for each in reversed(passes) if each not in taken][: options.sample]
    picked = [each._replace(suite="worst") for each in worst.values()]
    tables.write_passes(options.table, picked + [each._replace(suite="sample") for each in sample])
    return 0


def summary(rows: list[Json]) -> str:
    """For each suite: all its passes, then those of each type and layout, and of each pass."""
    groups: dict[tuple[str, str], list[Json]] = {}
    for row in rows:
        for kind in "all", f"{row['workload']['dtype']}, {row['layout']}", row["pass"]:
            groups.setdefault((row["suite"], kind), []).append(row)
    lines: list[list[object]] = []
    for key, group in sorted(groups.items()):
        if ratios := [ratio for row in group if (ratio := report.speedup(row))]:
            figures = statistics.geometric_mean(ratios), min(ratios)
            counts = (sum(ratio < limit for ratio in ratios) for limit in (0.95, 0.8))
            lines.append([*key, f"{len(ratios)} of {len(group)}", *figures, *counts])
    heading = ["Suite", "Kind", "Timed", "Geometric mean", "Least", "Under 0.95", "Under 0.8"]
    return report.table(heading, lines)


def time(options: argparse.Namespace) -> int:
    start = monotonic()
    deadline = start + options.seconds
    from survey_peer import Peers

    passes = [each for table in options.tables for each in tables.read_passes(table)]
    options.out.mkdir(parents=True, exist_ok=True)
    table, saved = options.out / "passes.csv", options.out / "results.json"
    tables.write_passes(table, passes)

    # The compiler has the idle cores while cuDNN has the GPU.
    with subprocess.Popen(["nice", options.bin / "bench_conv_plans", "compile", table]):
        workloads = [each.workload() for each in passes]
        peers = Peers(workloads, options.jobs, until=start + FIRST_CALLS_SHARE * options.seconds)
        results: Json = {"format": 1, "peer": peers.wait()}
        print(f"cuDNN's first calls took {monotonic() - start:.0f} s", flush=True)
        theirs = list(itertools.takewhile(lambda _: monotonic() < deadline, peers.times()))
    if len(theirs) < len(passes):
        print(f"--seconds leaves time for {len(theirs)} of {len(passes)} passes")
        if not theirs:
            return 1
        passes = passes[: len(theirs)]
        tables.write_passes(table, passes)
    command = [options.bin / "kiln", "bench", table, "--json", "--warmups", "1", "--runs", "3"]
    bench = subprocess.run(command, stdout=subprocess.PIPE)
    results["rows"] = rows = json.loads(bench.stdout)["rows"]

    for each, row, measured in zip(passes, rows, theirs, strict=True):
        row.update(measured, layout=each.layout)
        if (ratio := report.speedup(row)) is None:
            print(f"{describe(each)}: {row.get('message') or row['peer_message']}", flush=True)
        elif ratio < 0.95:
            times = f"{row['us']:.1f} us against {row['peer_us']:.1f}"
            print(f"{ratio:.2f}  {describe(each)}  {times}  {row['kernel']}", flush=True)
    saved.write_text(json.dumps(results))
    print(f"\n{results['peer']}\n\n{summary(rows)}")
    return bench.returncode


if __name__ == "__main__":
    arguments = parse_arguments()
    sys.exit(arguments.run(arguments))
