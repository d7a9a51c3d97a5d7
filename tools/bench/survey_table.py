"""The survey's layers, their passes, and the tables that hold them."""

from __future__ import annotations

import csv
import itertools
import math
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from report import PEAK_GBPS, PEAK_TFLOPS, Json

Axes = tuple[int, ...]

DTYPES = "f16", "tf32", "f32"
LAYOUTS = "channels_first", "channels_last"
PASSES = "fwd", "dgrad", "wgrad"


class Layer(NamedTuple):
    n: int
    c: int
    k: int
    input: Axes
    filter: Axes
    stride: Axes
    pad: Axes
    dilation: Axes
    groups: int

    @classmethod
    def of(cls, counts: Sequence[int], window: Sequence[Sequence[int]]) -> Layer:
        """After the input's sizes, one value may stand for every axis."""
        n, c, k, groups = counts
        rank = len(window[0])
        sizes, taps, stride, pad, dilation = ((tuple(axes) * rank)[:rank] for axes in window)
        return cls(n, c, k, sizes, taps, stride, pad, dilation, groups)

    @classmethod
    def parse(cls, row: dict[str, str]) -> Layer:
        window = [list(map(int, row[column].split("x"))) for column in cls._fields[3:8]]
        return cls.of([int(row[column]) for column in ("n", "c", "k", "groups")], window)

    def cells(self) -> list[object]:
        def text(axes: Axes) -> str:
            return "x".join(map(str, axes))

        window = (text(axes[:1] if len(set(axes)) == 1 else axes) for axes in self[4:8])
        return [self.n, self.c, self.k, text(self.input), *window, self.groups]

    def outputs(self) -> int:
        axes = zip(self.input, self.filter, self.stride, self.pad, self.dilation, strict=True)
        pixels = math.prod((i + 2 * p - (t - 1) * d - 1) // s + 1 for i, t, s, p, d in axes)
        return self.n * self.k * pixels


COLUMNS = ["suite", "name", *Layer._fields, "dtype", "layout", "passes"]


class Origin(NamedTuple):
    """The first model that has a layer."""

    library: str
    model: str
    batch: int


class Pass(NamedTuple):
    suite: str
    name: str
    layer: Layer
    dtype: str
    layout: str
    kind: str

    def cells(self) -> list[object]:
        return [self.suite, self.name, *self.layer.cells(), self.dtype, self.layout, self.kind]

    def floor_us(self) -> float:
        layer = self.layer
        terms = layer.c // layer.groups * math.prod(layer.filter)
        elements = layer.n * layer.c * math.prod(layer.input) + layer.k * terms + layer.outputs()
        memory = elements * (2 if self.dtype.endswith("16") else 4) / PEAK_GBPS / 1e3
        return max(memory, 2 * layer.outputs() * terms / PEAK_TFLOPS[self.dtype] / 1e6)

    def workload(self) -> Json:
        """As `kiln bench` describes it to the peer."""
        layer = self.layer
        weight = [layer.k, layer.c // layer.groups, *layer.filter]
        window = {"stride": layer.stride, "dilation": layer.dilation, "groups": layer.groups}
        padding = {"pad_low": layer.pad, "pad_high": layer.pad}
        epilogue = {"bias": False, "scale": False, "residual": False, "activation": "identity"}
        return {
            "pass": self.kind,
            "input": [layer.n, layer.c, *layer.input],
            "dtype": self.dtype,
            "channels_last": self.layout == "channels_last",
            "layers": [{"weight": weight, **window, **padding, **epilogue}],
        }


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def write_rows(path: Path, heading: list[str], rows: Iterable[list[object]]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([heading, *rows])


def read_layers(path: Path) -> dict[Layer, Origin]:
    return {
        Layer.parse(row): Origin(row["suite"], row["name"], int(row["notes"]))
        for row in read_rows(path)
    }


def write_layers(path: Path, layers: dict[Layer, Origin]) -> None:
    """A workload table at batch 1, whose notes are the usual batches."""
    rows = ([*origin[:2], *layer.cells(), origin.batch] for layer, origin in layers.items())
    write_rows(path, ["suite", "name", *Layer._fields, "notes"], rows)


def passes_of(layers: dict[Layer, Origin]) -> list[Pass]:
    return [
        Pass(library, model, sized, *rest)
        for layer, (library, model, batch) in layers.items()
        for sized in (layer, layer._replace(n=layer.n * batch))
        for rest in itertools.product(DTYPES, LAYOUTS, PASSES)
    ]


def read_passes(path: Path) -> list[Pass]:
    rows = read_rows(path)
    for row in rows:
        if set(row) != set(COLUMNS) or not set(row["passes"].split("+")) <= set(PASSES):
            sys.exit(f"{path}: the survey takes plain passes, in the columns {','.join(COLUMNS)}")
    return [
        Pass(row["suite"], row["name"], Layer.parse(row), row["dtype"], row["layout"], kind)
        for row in rows
        for kind in row["passes"].split("+")
    ]


def write_passes(path: Path, passes: Iterable[Pass]) -> None:
    write_rows(path, COLUMNS, (each.cells() for each in passes))
