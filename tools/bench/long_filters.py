#!/usr/bin/env python3
"""Times Kiln's kernels for long 1-D fp32 filters beside overlap-save on cuFFT.

Every variant runs at 4,194,304 outputs and 2,048 taps; then taps and length are swept, untuned.
Writes results.json, table.md and chart.svg.
"""

from __future__ import annotations

import argparse
import json
import math
import subprocess
import sys
from pathlib import Path

import report
from report import Json

ROOT = Path(__file__).resolve().parents[2]
OUTPUTS, TAPS = 1 << 22, 2048
BY_TAPS = [(OUTPUTS, taps) for taps in (8, 32, 128, 512, TAPS, 8192, 32768, 200_000)]
BY_LENGTH = [(outputs, TAPS) for outputs in (1 << 14, 1 << 17, 1 << 20, OUTPUTS, 1 << 24)]
SIZES = list(dict.fromkeys(BY_TAPS + BY_LENGTH))
MOST_DIRECT_FMAS = 2e11  # past this, the direct kernel alone would take seconds to time
SERIES = {"window": "#2b6cb0", "fft": "#2f855a", "cuFFT": "#c05621"}

Size = tuple[int, int]


def key(size: Size) -> str:
    return f"{size[0]}x{size[1]}"


def bench(options: argparse.Namespace, sizes: list[Size], *arguments: str) -> Json:
    """The rows of one run of `kiln bench`, by the key of their size."""
    table, saved = options.out / "filters.csv", options.out / "kiln.json"
    lines = [f"{key(s)},1,1,1,{s[0] + s[1] - 1},{s[1]},f32,channels_first\n" for s in sizes]
    table.write_text("name,n,c,k,input,filter,dtype,layout\n" + "".join(lines))
    saved.unlink(missing_ok=True)
    subprocess.run([options.bin / "kiln", "bench", table, "--save", saved, *arguments])
    rows = json.loads(saved.read_text())["rows"] if saved.exists() else []
    if not rows:
        sys.exit("kiln bench gave no results")
    return {row["name"]: row for row in rows}


def measure(options: argparse.Namespace) -> Json:
    import peer

    every = "--tune", "--candidates", "0"
    results: Json = {"format": 1, "tuned": {}}
    for name in ("window", "fft"):
        rows = bench(options, [(OUTPUTS, TAPS)], "--algorithm", name, *every)
        results["tuned"][name] = rows[key((OUTPUTS, TAPS))]
        sizes = [s for s in SIZES if name == "fft" or s[0] * s[1] < MOST_DIRECT_FMAS]
        results[name] = bench(options, sizes, "--algorithm", name)
    results["chosen"] = bench(options, SIZES)
    results["cuFFT"] = {}
    for size in SIZES:
        us, block = peer.time_overlap_save(*size)
        results["cuFFT"][key(size)] = {"status": "ok", "us": us, "kernel": f"blocks of {block}"}
    return results


def time_of(row: Json | None) -> float | None:
    return float(row["us"]) if row and row["status"] == "ok" else None


def rate(size: Size, us: float | None) -> int | None:
    """In G FMA/s, counting what the direct sum would do."""
    return round(size[0] * size[1] / us / 1e3) if us else None


def markdown(results: Json) -> str:
    headline = OUTPUTS, TAPS
    theirs = results["cuFFT"][key(headline)]

    def line(name: str, row: Json) -> list[object]:
        us = time_of(row)
        error = f"{row['error']:.1e}" if row.get("error") else row.get("message")
        return [name, us, rate(headline, us), theirs["us"] / us if us else None, error]

    lines = [line(f"cuFFT, {theirs['kernel']}", theirs)]
    for name, row in results["tuned"].items():
        lines.append(line(f"{row.get('kernel', name)}, the winner timed afresh", row))
        lines += [line(variant["name"], variant) for variant in row.get("candidates", [])]
    variants = report.table(["Variant", "us", "G FMA/s", "Speed-up", "Relative error"], lines)

    sweep: list[list[object]] = []
    for size in SIZES:
        times = [time_of(results[name].get(key(size))) for name in (*SERIES, "chosen")]
        kernel = results["chosen"].get(key(size), {}).get("kernel")
        sweep.append([*size, *times, rate(size, times[-1]), kernel])
    heading = ["Outputs", "Taps", *(f"{name} us" for name in (*SERIES, "chosen"))]
    device = results["tuned"]["fft"].get("device", "the GPU")
    return f"{OUTPUTS:,} outputs and {TAPS:,} taps, on {device}\n\n{variants}\n" + report.table(
        [*heading, "G FMA/s", "Chosen kernel"], sweep
    )


def panel(results: Json, sizes: list[Size], axis: int, left: int, title: str) -> list[str]:
    """Microseconds against one of the two sizes, both on logarithmic axes."""
    width, top, height = 340, 40, 260
    times = {
        name: [(s[axis], us) for s in sizes if (us := time_of(results[name].get(key(s))))]
        for name in SERIES
    }
    powers = [math.log10(us) for points in times.values() for _, us in points]
    low, high = math.floor(min(powers)), math.floor(max(powers)) + 1

    def x_of(size: int) -> float:
        first, last = sizes[0][axis], sizes[-1][axis]
        return left + width * math.log(size / first) / math.log(last / first)

    def y_of(us: float) -> float:
        return top + height * (high - math.log10(us)) / (high - low)

    parts = [report.text(left + width / 2, 20, title, "middle")]
    for tick in (10.0**power for power in range(low, high + 1)):
        parts.append(f'<path d="M{left} {y_of(tick):.0f}h{width}" stroke="#ccc"/>')
        parts.append(report.text(left - 6, y_of(tick) + 4, f"{tick:g} us", "end"))
    parts += [report.text(x_of(s[axis]), top + height + 16, str(s[axis]), "middle") for s in sizes]
    for position, (name, colour) in enumerate(SERIES.items()):
        path = " ".join(f"{x_of(size):.1f},{y_of(us):.1f}" for size, us in times[name])
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(report.text(left + 8, top + 14 * (position + 1), name, "start", colour))
    return parts


def chart(results: Json) -> str:
    parts = panel(results, BY_TAPS, 1, 70, f"Time by taps, at {OUTPUTS:,} outputs")
    parts += panel(results, BY_LENGTH, 0, 500, f"Time by outputs, at {TAPS:,} taps")
    return report.svg(880, 330, parts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=ROOT / "build/long_filters", help="the folder for the results")
    add("--bin", type=Path, default=ROOT / "build/bin", help="the folder of Kiln's programs")
    add("--redraw", type=Path, help="run nothing: write the table and chart of a results.json")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    results = json.loads(options.redraw.read_text()) if options.redraw else measure(options)
    (options.out / "results.json").write_text(json.dumps(results))
    (options.out / "table.md").write_text(markdown(results), encoding="utf-8")
    (options.out / "chart.svg").write_text(chart(results), encoding="utf-8")
    print(f"\n{markdown(results)}\nThe table and chart are in {options.out}")
    rows = [row for name in ("tuned", "window", "fft", "chosen") for row in results[name].values()]
    return 0 if all(row["status"] == "ok" for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
