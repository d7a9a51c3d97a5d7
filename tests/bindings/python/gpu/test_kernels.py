"""Users' kernels and plans on a real GPU, with each library's arrays."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
import row_sums
import tma_copy

import kiln
from kiln import conv

pytestmark = pytest.mark.skipif(kiln.device_count() == 0, reason="no GPU")


@pytest.fixture(params=["cupy", "torch"])
def library(request):
    module = pytest.importorskip(request.param)
    if request.param == "cupy":
        stream = module.cuda.Stream(non_blocking=True)
        return SimpleNamespace(put=module.asarray, get=module.asnumpy, side_stream=stream)
    return SimpleNamespace(
        put=lambda host: module.from_numpy(host).cuda(),
        get=lambda tensor: tensor.cpu().numpy(),
        side_stream=module.cuda.stream(module.cuda.Stream()),
    )


def integers(*shape, dtype=np.float32):
    """Small ones, whose sums are exact in any order."""
    return np.random.default_rng(1).integers(-3, 4, shape).astype(dtype)


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


@pytest.mark.parametrize("wrap", [lambda array: array, OnlyDlpack])
def test_a_cub_block_reduction(library, wrap):
    matrix = integers(37, 1001)
    sums = library.put(np.full(37, np.nan, np.float32))
    row_sums.build()(wrap(library.put(matrix)), wrap(sums), 37, 1001)
    np.testing.assert_array_equal(library.get(sums), matrix.sum(1))


def test_a_tma_copy(library):
    if int(kiln.device_info().arch[3:].rstrip("af")) < 90:
        pytest.skip("no TMA")
    matrix = np.random.default_rng(2).random((100, 200), np.float32)
    larger = library.put(np.zeros((128, 256), np.float32))
    tma_copy.copy(library.put(matrix), larger[:100, :200], matrix.shape)
    np.testing.assert_array_equal(library.get(larger), np.pad(matrix, ((0, 28), (0, 56))))


def test_launches_follow_the_librarys_current_stream(library):
    # On any other stream, the copy back would overtake this kernel.
    source = """
    __global__ void late(int* out) {
      for (const long long start = clock64(); clock64() - start < 50000000;) {}
      ++*out;
    }"""
    late = kiln.compile(source, "late", params={"out": "i32*"}, grid=1, block=1)
    out = library.put(np.zeros(1, np.int32))
    bound = late.bind(out)
    late.preload()
    kiln.synchronize()
    for count, context in enumerate([library.side_stream, contextlib.nullcontext()]):
        with context:
            late(out)
            assert library.get(out)[0] == 2 * count + 1
            bound()
            assert library.get(out)[0] == 2 * count + 2


def test_bf16_parameters_and_a_cuda_graph():
    torch = pytest.importorskip("torch")
    source = """
    #include <cuda_bf16.h>
    __global__ void add(__nv_bfloat16* x, __nv_bfloat16 step) { x[threadIdx.x] += step; }"""
    add = kiln.compile(source, "add", params={"x": "bf16*", "step": "bf16"}, grid=1, block=8)
    x = torch.zeros(8, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        add(x, 1.5)
    for _ in range(3):
        graph.replay()
    assert x.tolist() == [4.5] * 8
    with pytest.raises(kiln.InvalidArgument, match="CUDA device"):
        add(x.cpu(), 1.5)


def test_a_plan_found_by_timing(library):
    x, w = integers(2, 8, 7, 9), integers(4, 8, 3, 3)
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))
    expected = np.einsum("nchwrs,kcrs->nkhw", windows, w)
    operands = {"x": library.put(x), "w": library.put(w), "y": library.put(np.ones_like(expected))}
    problem = conv.Problem(**{name: conv.Tensor.of(array) for name, array in operands.items()})
    best = conv.find(problem, max_candidates=2)[0]
    assert (best.status, best.microseconds > 0) == ("ok", True)
    plan = conv.Plan(problem, conv.Options(algorithm=best.candidate.name))
    workspace = library.put(np.empty(plan.workspace_size(), np.uint8))
    plan.execute(**operands, workspace=workspace, scalars=conv.Scalars(alpha=2, beta=1))
    np.testing.assert_array_equal(library.get(operands["y"]), 2 * expected + 1)


def test_a_tuned_template_with_a_constant_table(library):
    source = """
    __constant__ int table[4];
    template <class T, int Tile>
    __global__ void add(T* x, int n) {
      const int i = blockIdx.x * Tile + threadIdx.x;
      if (i < n) x[i] += table[i % 4] + (Tile == 64);
    }"""
    description = {
        "name": "add",
        "entry": "add<${T}, ${tile}>",
        "templates": {"T": "f32"},
        "tunables": {"tile": [32, 64, 256]},
        "params": {"x": "${T}*[n]", "n": "i32"},
        "grid": "cdiv(n, tile)",
        "block": "tile",
    }
    pack, manager = kiln.Pack.from_source(source, [description]), kiln.default_manager()
    start, table = integers(4000, dtype=np.int64), np.array([5, 6, 7, 8], np.int32)
    x = library.put(start)
    values = {"T": x.dtype}
    manager.get(pack, "add", values).write_variable("table", table)
    trials = manager.tune(pack, "add", x, 4000, values=values)
    assert [trial.status for trial in trials] == ["ok", "ok", "wrong_result"]
    tuned = manager.choose(pack, "add", 4000, values=values)
    assert (tuned.match, tuned.tunables) == ("exact", trials[0].tunables)
    tuned.kernel(x, 4000)
    np.testing.assert_array_equal(library.get(x), start + np.tile(table, 1000))
