"""Says who runs each layer."""

from collections.abc import Sequence
from typing import NamedTuple

from kiln._kiln import Route


class Row(NamedTuple):
    layer: str  # the type, the filter's shape and the options
    pass_: str  # "fwd", "dgrad", "wgrad" or "bgrad". A transposed layer swaps the first two
    input: str
    runs_on: str  # "Kiln" or "PyTorch", at the next call
    kiln_calls: int
    pytorch_calls: int
    kernel: str
    why: str


class Fusion(NamedTuple):
    """One convolution of a graph that went through the torch.compile backend."""

    layer: str
    fused: str  # what runs with it, in one operator
    why: str  # it took in no more, or was left to PyTorch


# Those of each compiled graph, oldest first.
compiled_graphs: list[list[Fusion]] = []

_HEADING = "layer", "pass", "input", "runs on", "Kiln calls", "PyTorch calls", "kernel", "why"


class Report(str):
    """The tables as text, with their `rows` and `fusions` for programs."""

    rows: Sequence[Row] = ()
    fusions: Sequence[Fusion] = ()

    def __repr__(self) -> str:
        return str(self)


def _table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def report() -> Report:
    """Each layer and pass that was offered to Kiln: who runs it, with which kernel, and why.

    A second table has what the torch.compile backend fused, if it has been used.
    """
    rows = []
    for layer, pass_, size, on_kiln, ours, theirs, kernel, why in Route.report():
        runs_on, reason = "Kiln" if on_kiln else "PyTorch", why.decode(errors="backslashreplace")
        rows.append(Row(layer, pass_, size, runs_on, ours, theirs, kernel, reason))
    fusions = [fusion for graph in compiled_graphs for fusion in graph]
    text = _table([_HEADING, *rows])
    if fusions:
        text += "\n\n" + _table([("compiled layer", "fused", "why no more"), *fusions])
    table = Report(text)
    table.rows, table.fusions = rows, fusions
    return table
