#!/usr/bin/env python3
"""Runs `kiln bench` beside PyTorch with cuDNN, and writes results.json, table.md and chart.svg.

Options that aren't listed here, such as --suite, --pass and --tune, go to `kiln bench`.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import shlex
import subprocess
import sys
from pathlib import Path

import report
from report import Json

ROOT = Path(__file__).resolve().parents[2]


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--table", default="tools/bench/workloads/conv.csv", help="the workload table")
    add("--out", type=Path, default=ROOT / "build/compare", help="the folder for the results")
    add("--bin", type=Path, default=ROOT / "build/bin", help="the folder of Kiln's programs")
    add("--peer-limit", type=int, default=0, help="how many algorithms cuDNN tries; 0 for all")
    add("--peer-deterministic", action="store_true", help="put cuDNN in its deterministic mode")
    add("--peer-from", type=Path, help="take PyTorch's times from a results.json of this GPU")
    add("--redraw", type=Path, help="run nothing: write the table and chart of a results.json")
    add("--shapes", type=int, metavar="COUNT", help="compare on changing shapes, not on a table")
    return parser.parse_known_args()


def compare_shapes(options: argparse.Namespace) -> None:
    import peer

    command = [options.bin / "bench_conv_shapes", str(options.shapes)]
    ours = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    name = peer.configure(benchmark=False)
    theirs = peer.time_changing_shapes([size[:2] for size in ours["sizes"]])
    print(f"{options.shapes} sizes: Kiln {ours['total_us']:.0f} us, {ours['compiles']} compiles")
    print(f"{name}, benchmark mode off: {theirs:.0f} us, {theirs / ours['total_us']:.2f} times")


def run_kiln(options: argparse.Namespace, passed_on: list[str]) -> tuple[Json, int]:
    saved = options.out / "kiln.json"
    saved.unlink(missing_ok=True)
    arguments = ["bench", options.table, *passed_on]
    status = subprocess.run([options.bin / "kiln", *arguments, "--save", saved]).returncode
    rows = json.loads(saved.read_text())["rows"] if saved.exists() else []
    if not rows:
        sys.exit(status or 1)
    return {"format": 1, "command": shlex.join(["kiln", *arguments]), "rows": rows}, status


def add_peer_times(results: Json, options: argparse.Namespace) -> None:
    import peer

    results["peer"] = peer.configure(
        benchmark=True, limit=options.peer_limit, deterministic=options.peer_deterministic
    )
    earlier = json.loads(options.peer_from.read_text())["rows"] if options.peer_from else []
    known = {json.dumps(row["workload"]): row["peer_us"] for row in earlier if "peer_us" in row}
    for row in results["rows"]:
        if row["part"]:
            continue
        try:
            key = json.dumps(row["workload"])
            row["peer_us"] = known.get(key) or peer.time_workload(row["workload"])
            print(f"{report.label(row):<48}{row['peer_us']:10.2f} us in PyTorch", flush=True)
        except (RuntimeError, AttributeError) as error:
            row["peer_message"] = f"PyTorch: {error}"
            print(f"{report.label(row)}: {error}", file=sys.stderr)
        (options.out / "results.json").write_text(json.dumps(results))


def main() -> int:
    options, passed_on = parse_arguments()
    if options.shapes:
        compare_shapes(options)
        return 0
    options.out.mkdir(parents=True, exist_ok=True)
    if options.redraw:
        results, status = json.loads(options.redraw.read_text()), 0
    else:
        if importlib.util.find_spec("torch") is None:
            sys.exit("compare.py needs PyTorch, built for CUDA")
        results, status = run_kiln(options, passed_on)
        add_peer_times(results, options)
    (options.out / "table.md").write_text(report.markdown(results), encoding="utf-8")
    (options.out / "chart.svg").write_text(report.chart(results), encoding="utf-8")
    print(f"\n{report.summary(results)}\nThe table and chart are in {options.out}")
    return status


if __name__ == "__main__":
    sys.exit(main())
