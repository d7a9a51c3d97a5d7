"""Times many workloads with cuDNN, whose first call of each takes far longer than the timing."""

from __future__ import annotations

import contextlib
import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from time import monotonic
from typing import Any

import peer
import torch
from report import Json


def first_call(workload: Json) -> None:
    torch.backends.cudnn.allow_tf32 = workload["dtype"] == "tf32"
    with contextlib.suppress(RuntimeError):  # the timing meets it again, and reports it
        peer.make_call(workload)()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def measure(workload: Json) -> Json:
    try:
        return {"peer_us": peer.time_workload(workload, warmups=1, runs=3)}
    except RuntimeError as error:
        return {"peer_message": f"PyTorch: {error}"}


def serve(workloads: Sequence[Json], pipe: Connection, until: float) -> None:
    name = peer.configure(benchmark=True, limit=10)
    # PyTorch keeps cuDNN's choices for each thread, so those made on a shared GPU are forgotten.
    with ThreadPoolExecutor(1) as thread:
        for workload in workloads:
            if monotonic() < until:
                thread.submit(first_call, workload).result()
    pipe.send(name)
    while (index := pipe.recv()) is not None:
        pipe.send(measure(workloads[index]))


class Peers:
    """Processes that share the workloads out, and at once start to compile and load kernels.

    They start no such call after `until`, on the monotonic clock. Each later chooses its
    algorithms again, and times them, with the GPU to itself.
    """

    def __init__(self, workloads: Sequence[Json], processes: int, until: float) -> None:
        context = multiprocessing.get_context("fork")
        self.count = len(workloads)
        self.pipes: list[Any] = []
        for first in range(processes):
            ours, theirs = context.Pipe()
            share = workloads[first::processes]
            context.Process(target=serve, args=(share, theirs, until), daemon=True).start()
            theirs.close()
            self.pipes.append(ours)

    def wait(self) -> str:
        """Returns the peer's name once the GPU is idle."""
        (name,) = {pipe.recv() for pipe in self.pipes}
        return str(name)

    def times(self) -> Iterator[Json]:
        for position in range(self.count):
            index, process = divmod(position, len(self.pipes))
            self.pipes[process].send(index)
            yield self.pipes[process].recv()
