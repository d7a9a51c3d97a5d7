"""Turns the results of a comparison into a Markdown table and an SVG chart."""

from __future__ import annotations

import html
import math
import re
import statistics
from typing import Any

Json = dict[str, Any]

# An H100's limits: memory in GB/s, and dense arithmetic in TFLOP/s.
PEAK_GBPS = 3000
PEAK_TFLOPS = {"f16": 798, "bf16": 798, "tf32": 399, "f32": 67, "f64": 67}
PEAK_TFLOPS |= dict.fromkeys(("e4m3", "e5m2", "i8"), 2 * PEAK_TFLOPS["f16"])


def label(row: Json) -> str:
    return f"{row['suite']}/{row['name']} {row['pass']} {row['part']}".strip()


def speedup(row: Json) -> float | None:
    """The peer's time over Kiln's, where both ran and Kiln's result wasn't wrong."""
    if row["status"] not in ("ok", "unchecked") or not row.get("us") or not row.get("peer_us"):
        return None
    return float(row["peer_us"] / row["us"])


def floor_us(row: Json) -> float | None:
    if not row.get("us") or "H100" not in row["device"]:
        return None
    peak = PEAK_TFLOPS[row["workload"]["dtype"]]
    return float(row["us"] * max(row["gbps"] / PEAK_GBPS, row["tflops"] / peak))


def cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.2f}"
    return re.sub(r"([\\|<`\[*])", r"\\\1", " ".join(str(value).split()))


def table(heading: list[str], rows: list[list[object]]) -> str:
    lines = [heading, ["---"] * len(heading), *([cell(value) for value in row] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def summary_row(suite: str, kind: str, rows: list[Json]) -> list[object]:
    ratios = {label(row): ratio for row in rows if (ratio := speedup(row))}
    count = f"{len(ratios)} of {len(rows)}"
    if not ratios:
        return [suite, kind, count, None, None, None, None]
    worst = min(ratios, key=ratios.__getitem__)
    untuned = [row["untuned_us"] / row["us"] for row in rows if row.get("untuned_us")]
    mean = statistics.geometric_mean
    figures = [mean(ratios.values()), ratios[worst], worst.partition("/")[2]]
    return [suite, kind, count, *figures, mean(untuned) if untuned else None]


def pairs(results: Json) -> str:
    """The times of each pair's parts side by side; empty if there is no pair."""
    groups: dict[str, list[Json]] = {}
    for row in results["rows"]:
        if len(row["workload"]["layers"]) > 1 and row["status"] in ("ok", "unchecked"):
            groups.setdefault(label(row | {"part": ""}), []).append(row)
    lines: list[list[object]] = []
    for name, rows in groups.items():
        parts = {row["part"]: row for row in rows}
        whole = parts.get("", {})
        fused = min((row["us"] for row in rows if row["kernel"].endswith("/fused")), default=None)
        times = [parts.get(part, {}).get("us") for part in ("first", "second", "unfused")]
        ratio = speedup(whole) if whole else None
        lines.append([name, whole.get("peer_us"), *times, fused, whole.get("us"), ratio])
    heading = ["Pair (us)", "Peer", "First", "Second", "Unfused", "Fused", "Chosen", "Speed-up"]
    return f"\n{table(heading, lines)}" if lines else ""


def summary(results: Json) -> str:
    suites: dict[str, dict[str, list[Json]]] = {}
    for row in results["rows"]:
        if not row["part"]:
            suites.setdefault(row["suite"], {}).setdefault(row["pass"], []).append(row)
    lines = []
    for suite, passes in suites.items():
        lines += [summary_row(suite, kind, rows) for kind, rows in passes.items()]
        if len(passes) > 1:
            lines.append(summary_row(suite, "all", [r for rows in passes.values() for r in rows]))
    heading = ["Suite", "Pass", "Rows", "Geometric mean", "Least", "Its row", "Untuned over tuned"]
    return f"{title(results)}\n\n{table(heading, lines)}{pairs(results)}"


def title(results: Json) -> str:
    device = next((row["device"] for row in results["rows"] if "device" in row), "the GPU")
    return f"Time of {results['peer']} over Kiln's, on {device}"


def markdown(results: Json) -> str:
    lines: list[list[object]] = [
        [
            label(row),
            floor_us(row),
            row.get("peer_us"),
            row.get("us"),
            speedup(row),
            row.get("message") or row.get("peer_message") or row.get("kernel"),
        ]
        for row in results["rows"]
    ]
    details = table(["Row", "Floor us", "Peer us", "Kiln us", "Speed-up", "Kernel"], lines)
    return f"{summary(results)}\n`{results['command']}`\n\n{details}"


def text(x: float, y: float, words: str, anchor: str, colour: str = "black") -> str:
    place = f'x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"'
    return f'<text {place} fill="{colour}">{html.escape(words)}</text>'


def svg(width: int, height: int, parts: list[str]) -> str:
    style = f'width="{width}" height="{height}" font-family="sans-serif" font-size="11"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {style}>'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])


def chart(results: Json) -> str:
    bars = [(label(row), ratio) for row in results["rows"] if (ratio := speedup(row))]
    return bar_chart(title(results), bars)


def bar_chart(heading: str, bars: list[tuple[str, float]], left: int = 270) -> str:
    """On a logarithmic axis that starts from a speed-up of 1. The names end at `left`."""
    powers = [math.log2(ratio) for _, ratio in bars]
    low, high = math.floor(min([-1.0, *powers])), math.ceil(max([1.0, *powers]))
    width, top, pitch = 440, 50, 14
    bottom = top + pitch * len(bars)

    def x_of(power: float) -> float:
        return left + width * (power - low) / (high - low)

    parts = [text(8, 18, heading, "start")]
    for tick in range(low, high + 1):
        parts.append(f'<path d="M{x_of(tick):.0f} {top}V{bottom}" stroke="#ccc"/>')
        parts.append(text(x_of(tick), top - 6, f"{2.0**tick:g}x", "middle"))
    for position, ((name, ratio), power) in enumerate(zip(bars, powers, strict=True)):
        y = top + pitch * position
        colour = "#2b6cb0" if ratio >= 1 else "#c05621"
        line = f"M{x_of(0):.1f} {y + 7}H{x_of(power):.1f}"
        parts.append(f'<path d="{line}" stroke="{colour}" stroke-width="10"/>')
        parts.append(text(left - 8, y + 11, name, "end"))
        parts.append(text(x_of(max(power, 0)) + 4, y + 11, f"{ratio:.2f}", "start"))
    return svg(left + width + 50, bottom + 10, parts)
