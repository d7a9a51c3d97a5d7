"""Imports kiln.torch for the GPU or the emulator, and watches who runs what."""

import contextlib
import functools
import inspect
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn

import kiln

EMULATED = os.environ.get("KILN_FAKE_UNIFIED") == "1"
DEVICE = "cpu" if EMULATED else "cuda"

if EMULATED:
    kiln._kiln.Route.attach = functools.partial(kiln._kiln.Route.attach, emulated=True)

import kiln.torch as kt  # noqa: E402

if EMULATED:
    kt._modules._runs_on_kiln = torch.is_floating_point


class Doubled(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


def integers(*shape, dtype=torch.float16, last=True):
    """Every algorithm gives their sums exactly."""
    values = torch.randint(-2, 3, shape).to(DEVICE, dtype)
    return values.movedim(1, -1).contiguous().movedim(-1, 1) if last and len(shape) > 3 else values


def compiles():
    return kiln.default_manager().statistics().compiles


def _totals():
    rows = kt.report().rows
    return sum(row.kiln_calls for row in rows), sum(row.pytorch_calls for row in rows)


@contextlib.contextmanager
def counting():
    """The passes in the block that were offered to Kiln, by who ran them."""
    calls, before = SimpleNamespace(), _totals()
    yield calls
    calls.kiln, calls.pytorch = (now - then for now, then in zip(_totals(), before, strict=True))


def in_new_process(function, *arguments, **environment):
    """Calls a test module's function, and returns its result and its standard error."""
    program = (
        f"import json, {Path(inspect.getfile(function)).stem} as tests; "
        f"print(json.dumps(tests.{function.__name__}(*{arguments!r})))"
    )
    settings = os.environ | {name: str(value) for name, value in environment.items()}
    settings["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    done = subprocess.run(
        [sys.executable, "-c", program], env=settings, capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1]), done.stderr
