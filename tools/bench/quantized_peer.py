"""Builds, checks and times cuDNN's 8-bit convolutions through its graph API."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import peer
import torch
from report import Json

# isort: split
import cudnn  # after torch, which loads the library for it

DTYPES = peer.DTYPES | {"e4m3": torch.float8_e4m3fn, "i8": torch.int8}
DEVIATIONS = {"e4m3": 96, "i8": 32}  # as `kiln bench` fills these types
LARGEST = {"e4m3": 448, "i8": 127}
# The type of the sums, and whether a node scales them by one number. These are cuDNN's fastest
# graphs: a scale for each channel costs a little more, and FLOAT sums of fp8 three times as much.
SUMS = {"e4m3": "FAST_FLOAT_FOR_FP8", "i8": "INT32"}
SCALED = {"e4m3": [True], "i8": [True, False]}  # other engines take the bare i8 convolution
LARGEST_ERROR = 0.05  # root mean square, over the result's; truncating to i8 costs 0.03
X, W, SCALE, Y = range(1, 5)


@cache
def handle() -> int:
    torch.cuda.init()
    return int(cudnn.create_handle())


def version() -> str:
    return f"cuDNN {cudnn.backend_version_string()} through frontend {cudnn.__version__}"


def channels_last(shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape[0], *shape[2:], shape[1], dtype=dtype, device="cuda").movedim(-1, 1)


def random(shape: list[int], name: str) -> torch.Tensor:
    values = channels_last(shape, torch.float32).normal_(0, DEVIATIONS[name])
    values.clamp_(-LARGEST[name], LARGEST[name])
    return channels_last(shape, DTYPES[name]).copy_(values.round_() if name == "i8" else values)


class Operands:
    """One layer's tensors, with a scale that keeps an 8-bit result within its range."""

    def __init__(self, layer: Json) -> None:
        self.layer, kind = layer, layer["dtype"]
        self.x, self.w = random(layer["input"], kind), random(layer["weight"], kind)
        self.y = channels_last(
            peer.output_shape(layer["input"], layer), DTYPES[layer["output_dtype"]]
        )
        scale = 0.7 / (DEVIATIONS[kind] * math.sqrt(math.prod(layer["weight"][1:])))
        self.scale = torch.full([1] * self.x.dim(), scale, device="cuda")

    def by_uid(self, scaled: bool) -> dict[int, torch.Tensor]:
        return {X: self.x, W: self.w, Y: self.y} | ({SCALE: self.scale} if scaled else {})

    def error(self, scaled: bool) -> float:
        """Of the last image of y. TF32 holds each 8-bit value, so the reference is good to f32."""
        layer = self.layer
        window = layer["stride"], layer["pad_low"], layer["dilation"]
        rest = False, [0] * len(window[0]), 1
        right = torch.convolution(self.x[-1:].float(), self.w.float(), None, *window, *rest)
        right *= self.scale if scaled else 1
        if largest := LARGEST.get(layer["output_dtype"]):
            right.clamp_(-largest, largest)
        return float((self.y[-1:].float() - right).norm() / right.norm())


@dataclass
class Plan:
    graph: Any
    index: int
    scaled: bool
    name: str

    def workspace(self) -> torch.Tensor:
        size = self.graph.get_workspace_size_plan_at_index(self.index)
        return torch.empty(max(size, 1), dtype=torch.uint8, device="cuda")

    def run(self, operands: Operands, workspace: torch.Tensor) -> None:
        cudnn.set_stream(handle(), torch.cuda.current_stream().cuda_stream)
        tensors = operands.by_uid(self.scaled)
        self.graph.execute_plan_at_index(tensors, workspace, self.index, handle=handle())

    def time(self, sets: list[Operands], warmups: int = 2, runs: int = 7) -> float:
        workspace = self.workspace()
        return peer.time_calls([partial(self.run, each, workspace) for each in sets], warmups, runs)


@dataclass
class Search:
    layer: Json
    plans: list[Plan] = field(default_factory=list)
    listed: int = 0
    tried: int = 0
    refusals: dict[str, str] = field(default_factory=dict)


def make_graph(operands: Operands, scaled: bool) -> Any:  # noqa: ANN401
    layer, tensors, types = operands.layer, operands.by_uid(scaled), cudnn.data_type.__members__
    graph = cudnn.pygraph(handle=handle(), compute_data_type=types["FLOAT"])

    def declare(uid: int) -> object:
        given = tensors[uid]
        return graph.tensor(list(given.shape), list(given.stride()), given.dtype, uid=uid)

    shape, strides = list(operands.y.shape), list(operands.y.stride())
    sums = types[SUMS[layer["dtype"]]]
    between = types["INT32" if layer["dtype"] == "i8" else "FLOAT"]
    result = graph.conv_fprop(
        image=declare(X),
        weight=declare(W),
        pre_padding=layer["pad_low"],
        post_padding=layer["pad_high"],
        stride=layer["stride"],
        dilation=layer["dilation"],
        compute_data_type=sums,
    )
    if scaled:
        result.set_dim(shape).set_stride(strides).set_data_type(between)
        result = graph.mul(result, declare(SCALE), compute_data_type=types["FLOAT"])
    result.set_output(True).set_dim(shape).set_stride(strides).set_uid(Y)
    result.set_data_type(operands.y.dtype)
    graph.validate()
    graph.build_operation_graph()
    return graph


def list_plans(operands: Operands, scaled: bool) -> list[Plan]:
    """What heuristics A and B list, in turns, or else the fallbacks. None is built yet."""

    def listed_by(mode: object) -> Iterator[Plan]:
        graph = make_graph(operands, scaled)
        graph.create_execution_plans([mode])
        for index in range(graph.get_execution_plan_count()):
            name = graph.get_plan_name_at_index(index)
            yield Plan(graph, index, scaled, f"{'scaled' if scaled else 'bare'} {name}")

    lists: list[list[Plan]] = []
    failure = RuntimeError("the heuristics list no plan")
    for mode in (cudnn.heur_mode.A, cudnn.heur_mode.B, cudnn.heur_mode.FALLBACK):
        if mode == cudnn.heur_mode.FALLBACK and any(lists):
            break
        try:
            lists.append(list(listed_by(mode)))
        except Exception as error:  # the frontend's errors share no other base
            failure = RuntimeError(error)
    if not any(lists):
        raise failure
    return list({plan.name: plan for plan in in_turns(lists)}.values())


def in_turns(lists: list[list[Plan]]) -> list[Plan]:
    return [plan for turn in itertools.zip_longest(*lists) for plan in turn if plan]


def build(layer: Json, seconds: float) -> Search:
    """The plans that give the right result. After `seconds`, no more are built if there is one."""
    search, operands = Search(layer), Operands(layer)
    lists: list[list[Plan]] = []
    operands.error(False)  # loads cuDNN's libraries, which is no part of the search
    for scaled in SCALED[layer["dtype"]]:
        try:
            lists.append(list_plans(operands, scaled))
        except RuntimeError as error:
            search.refusals["scaled" if scaled else "bare"] = str(error)
    search.listed = sum(map(len, lists))
    deadline = time.monotonic() + seconds
    for plan in in_turns(lists):
        if search.plans and search.tried >= len(lists) and time.monotonic() > deadline:
            break
        search.tried += 1
        try:
            plan.graph.build_plan_at_index(plan.index)
            operands.y.zero_()
            plan.run(operands, plan.workspace())
            if not (distance := operands.error(plan.scaled)) <= LARGEST_ERROR:
                raise RuntimeError(f"its result is off by {distance:.2g}")
            search.plans.append(plan)
        except Exception as error:
            search.refusals[plan.name] = str(error)
    return search


def time_best(search: Search) -> Json:
    """Times each plan briefly, and the fastest afresh as `kiln bench` does."""
    result: Json = {"listed": search.listed, "tried": search.tried, "refusals": search.refusals}
    if not search.plans:
        return result
    sets = [Operands(search.layer)]
    size = sum(tensor.nbytes for tensor in sets[0].by_uid(False).values())
    sets += [Operands(search.layer) for _ in range(peer.set_count(size) - 1)]
    times = {}
    for plan in search.plans:
        try:
            times[plan.name] = plan.time(sets, 1, 2)
        except Exception as error:
            search.refusals[plan.name] = str(error)
    if times:
        best = min(search.plans, key=lambda plan: times.get(plan.name, math.inf))
        result |= {"us": best.time(sets), "plan": best.name, "plans": times}
    return result
