import ctypes
import gc
import json
import struct
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from fake import Capsule, Interface, aligned, array, last_launch, launch_count, probe

import kiln


@pytest.fixture(scope="module")
def saxpy():
    return kiln.load("tests/data/saxpy.kpack", "saxpy")


@pytest.mark.parametrize("wrap", [Interface, Capsule, lambda host: Capsule(host, versioned=False)])
def test_arrays_numbers_and_geometry_reach_the_driver(saxpy, wrap):
    x, y = wrap(aligned(1000)), wrap(aligned(1004)[4:])
    saxpy(x, y, 2, np.int32(1000))
    launch = last_launch()
    assert launch["params"] == [x.pointer, y.pointer, struct.pack("f", 2), struct.pack("q", 1000)]
    assert (launch["grid"], launch["block"]) == ([4, 1, 1], [256, 1, 1])


def test_each_part_of_the_geometry_can_be_overridden(saxpy):
    saxpy(0x1000, None, 1.0, 1000, block=(32, 2), shared=64, cluster=2)
    launch = last_launch()
    assert launch["params"][:2] == [struct.pack("Q", 0x1000), bytes(8)]
    got = [launch[part] for part in ("grid", "block", "shared", "cluster")]
    assert got == [[4, 1, 1], [32, 2, 1], 64, [2, 1, 1]]
    saxpy(0, 0, 1.0, 1000, grid=[1, 2, 3])
    assert (last_launch()["grid"], last_launch()["block"]) == ([1, 2, 3], [256, 1, 1])


def test_the_stream_is_the_one_given_or_else_the_arrays(saxpy):
    ours, theirs = probe.new_stream(), probe.new_stream()
    x = array(8, stream=theirs)
    forms = [
        ours,
        SimpleNamespace(cuda_stream=ours),
        SimpleNamespace(ptr=ours, synchronize=None),
        SimpleNamespace(__cuda_stream__=lambda: (0, ours)),
    ]
    for form in forms:
        saxpy(x, x, 1.0, 8, stream=form)
        assert last_launch()["stream"] == ours
    saxpy(x, x, 1.0, 8)
    assert last_launch()["stream"] == theirs

    capsule = Capsule(aligned(8))
    saxpy(capsule, x, 1.0, 8, stream=ours)
    saxpy(capsule, x, 1.0, 8)
    assert (capsule.streams, last_launch()["stream"]) == ([ours, 1], 0)


def test_cupys_arrays_are_read_by_their_attributes(saxpy, monkeypatch):
    current = SimpleNamespace(ptr=probe.new_stream())
    cuda = SimpleNamespace(get_current_stream=lambda: current)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
    x, host = type("ndarray", (), {"__module__": "cupy"})(), aligned((2, 4))
    x.data = SimpleNamespace(ptr=host.ctypes.data, device_id=0)
    x.dtype, x.shape, x.strides = host.dtype, host.shape, host.strides
    bound = saxpy.bind(x, x, 1.0, 8)
    current.ptr = probe.new_stream()
    bound()
    assert last_launch()["params"][0] == Interface(host).pointer
    assert last_launch()["stream"] == current.ptr
    x.strides = (32, 4)
    with pytest.raises(kiln.InvalidArgument, match=r"strides \(8, 1\)"):
        saxpy(x, x, 1.0, 8)


def test_tensors_of_a_pytorch_without_the_c_interface(saxpy, monkeypatch):
    current = SimpleNamespace(cuda_stream=probe.new_stream())
    cuda = SimpleNamespace(current_stream=lambda _: current)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    host = aligned(8)
    members = {"is_cuda": True, "device": 0, "dtype": "torch.float32", "shape": (8,)}
    members |= {"element_size": lambda _: 4, "stride": lambda _: (1,)}
    x = type("Tensor", (), members | {"data_ptr": lambda _: host.ctypes.data})()
    saxpy(x, x, 1.0, 8)
    assert last_launch()["params"][0] == Interface(host).pointer
    assert last_launch()["stream"] == current.cuda_stream
    x.dtype = "torch.int32"
    with pytest.raises(kiln.InvalidArgument, match="i32"):
        saxpy(x, x, 1.0, 8)


def test_a_bound_launch_keeps_its_arrays_and_follows_their_stream(saxpy):
    x = array(300, stream=1)
    bound = saxpy.bind(x, x, 3.0, 300)
    x.stream = probe.new_stream()
    alive, pointer, stream = weakref.ref(x), x.pointer, x.stream
    del x
    gc.collect()
    bound()
    launch = last_launch()
    assert (launch["params"][0], launch["grid"], launch["stream"]) == (pointer, [2, 1, 1], stream)
    bound(stream=0)
    assert last_launch()["stream"] == 0
    del bound
    assert alive() is None


def read_only():
    host = aligned(8)
    host.flags.writeable = False
    return host


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({0: array(8, np.float64)}, kiln.InvalidArgument, r"'x' is f32\*, but an array of f64"),
        ({0: aligned(8)}, kiln.InvalidArgument, "'x' must be an array on a CUDA device"),
        ({0: Interface(aligned(16)[::2])}, kiln.InvalidArgument, r"strides \(2\)"),
        ({0: Interface(aligned(8)[::-1])}, kiln.InvalidArgument, r"strides \(-1\)"),
        ({0: array(8, ">f4")}, kiln.InvalidArgument, ">f4"),
        ({0: [1.0]}, TypeError, "'x' must be a CUDA array"),
        ({0: -1}, kiln.InvalidArgument, "out of range"),
        ({0: 1.5}, kiln.InvalidArgument, "'x'"),
        ({1: Interface(read_only())}, kiln.InvalidArgument, "read-only"),
        ({1: Capsule(read_only())}, kiln.InvalidArgument, "read-only"),
        ({0: Capsule(aligned(8)), 1: Capsule(aligned(8), 1)}, kiln.InvalidArgument, "device 1"),
        ({2: array(1)}, kiln.InvalidArgument, "'a'"),
        ({2: aligned(1)}, TypeError, "'a' must be a number"),
        ({1: array(7)}, kiln.InvalidArgument, r"'y' needs 8 elements \(n\), but the array has 7"),
        ({3: 8.0}, kiln.InvalidArgument, "'n'"),
        ({3: 1 << 70}, kiln.InvalidArgument, "out of range"),
        ({4: 0}, kiln.InvalidArgument, "takes 4 arguments"),
    ],
)
def test_bad_arguments_launch_nothing(saxpy, changes, kind, words):
    arguments = {0: array(8), 1: array(8), 2: 1.0, 3: 8} | changes
    before = launch_count()
    with pytest.raises(kind, match=words):
        saxpy(*arguments.values())
    with pytest.raises(kind, match=words):
        saxpy.bind(*arguments.values())()
    assert launch_count() == before


@pytest.mark.parametrize(
    "keywords", [{"grid": ()}, {"grid": 1.0}, {"block": (1,) * 4}, {"stream": "s"}, {"stream": -1}]
)
def test_bad_keywords_are_named(saxpy, keywords):
    with pytest.raises((TypeError, ValueError), match=next(iter(keywords))):
        saxpy(0, 0, 1.0, 8, **keywords)


EVERY_KIND = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
struct Range { int first; float step; };
__global__ void every(bool, signed char, unsigned short, unsigned long long, __half,
                      __nv_bfloat16, double, Range) {}
"""


class Range(ctypes.Structure):
    _fields_ = (("first", ctypes.c_int), ("step", ctypes.c_float))


def test_every_kind_of_scalar_and_a_struct():
    expected = struct.pack("=?bHQeHdif", True, -3, 65535, 2**64 - 1, 1.5, 0x3FC0, 0.25, 7, 0.5)
    types = ["bool", "i8", "u16", "u64", "f16", "bf16", "f64", {"type": "struct", "size": 8}]
    typed = kiln.compile(EVERY_KIND, "every", params=dict(zip("abcdefgh", types, strict=True)))
    for value in (Range(7, 0.5), np.array((7, 0.5), "i4,f4"), struct.pack("if", 7, 0.5)):
        typed(True, -3, 65535, 2**64 - 1, 1.5, np.float16(1.5), 0.25, value, grid=1, block=1)
        assert b"".join(last_launch()["params"]) == expected
    with pytest.raises(kiln.InvalidArgument, match="'b'"):
        typed(True, 128, 0, 0, 0, 0, 0, Range(), grid=1, block=1)

    bare = kiln.compile(EVERY_KIND, "every")
    rest = np.uint16(65535), 2**64 - 1, np.float16(1.5), b"\xc0\x3f", 0.25, Range(7, 0.5)
    bare(np.True_, ctypes.c_int8(-3), *rest, grid=1, block=1)
    assert b"".join(last_launch()["params"]) == expected
    bare(True, -3, 65535, 2**64 - 1, 1.5, 1.5, 0.25, Range(7, 0.5), grid=1, block=1)
    assert b"".join(last_launch()["params"]) == expected
    with pytest.raises(kiln.InvalidArgument, match="8 bytes in its binary"):
        bare(True, -3, *rest[:-1], b"four", grid=1, block=1)
    with pytest.raises(kiln.InvalidArgument, match="give grid and block"):
        bare(True, np.int8(-3), *rest)


def test_a_numpy_scalar_with_dlpack_is_still_a_number():
    class Scalar(np.float32):
        __dlpack__ = np.zeros(()).__dlpack__
        __dlpack_device__ = np.zeros(()).__dlpack_device__

    kiln.compile("__global__ void one(float) {}", "one")(Scalar(1.5), grid=1, block=1)
    assert last_launch()["params"] == [struct.pack("f", 1.5)]


def test_tensor_maps_are_encoded_and_checked():
    source = """
    struct alignas(64) Map { char bytes[128]; };
    __global__ void copy(const __grid_constant__ Map map) {}
    """
    wanted = {"type": "tensor_map", "element": "f16", "box": [64, 8], "swizzle": 128}
    copy = kiln.compile(source, "copy", params={"map": wanted}, grid=1, block=32)
    x = array((40, 192), np.float16)
    tiles = kiln.TensorMap.tiled(x, (8, 64), swizzle=128)
    copy(tiles)
    assert last_launch()["params"] == [bytes(tiles)]
    assert struct.unpack_from("QQQ", bytes(tiles))[::2] == (x.host.ctypes.data, 192)

    with pytest.raises(kiln.InvalidArgument, match="boxes of 64x8"):
        copy(kiln.TensorMap.tiled(x, (16, 64), swizzle=128))
    with pytest.raises(kiln.InvalidArgument, match="256"):
        kiln.TensorMap.tiled(x, (512, 64))
    with pytest.raises(kiln.InvalidArgument, match="stride of 1"):
        kiln.TensorMap.tiled(Interface(x.host.T), (8, 8))
    with pytest.raises(kiln.InvalidArgument, match="box needs 2 values"):
        kiln.TensorMap.tiled(x, 8)

    image = array((2, 9, 9, 64), np.float16)
    window = {"pixels": 32, "channels": 64, "upper": (-1, -1)}
    assert bytes(kiln.TensorMap.im2col(image, lower=(-1, -1), **window))[:8] == image.pointer
    with pytest.raises(kiln.InvalidArgument, match="-200"):
        kiln.TensorMap.im2col(image, lower=(-1, -200), **window)


def test_workspace_sizes_follow_the_scalars():
    params = {"spare": "workspace f64*[3 * n]", "n": "i32"}
    source = "__global__ void sum(double* spare, int n) {}"
    assert kiln.compile(source, "sum", params=params, block=1).workspace_sizes(5, grid=1) == [120]


def test_tritons_integers_take_either_sign():
    seeded = kiln.load("tests/data/triton-versions", "seeded")
    seeded(array(32, np.uint32), 2**32 - 1, grid=1)
    assert last_launch()["params"][1] == b"\xff" * 4
    with pytest.raises(kiln.InvalidArgument):
        seeded(array(32, np.uint32), 2**32, grid=1)
    with pytest.raises(kiln.InvalidArgument):
        seeded(array(32, np.float32), 1, grid=1)


def test_a_linked_kernel_shows_in_the_statistics():
    manager = kiln.Manager(cache_dir="off", cache_path=[])
    source = "extern __device__ int f(); __global__ void k(int* p) { *p = f(); }"
    link = {"f.cu": "__device__ int f() { return 1; }"}
    kiln.compile(source, "k", link=link, manager=manager)(array(1, np.int32), grid=1, block=1)
    with pytest.raises(TypeError, match="text or bytes"):
        kiln.compile(source, "k", link={"f.cu": 1})
    (row,) = manager.kernel_statistics()
    assert (row.name, row.origin, row.compiles, row.loads) == ("k", "compiler", 1, 1)
    assert json.loads(manager.statistics_json())["by_kernel"] == [row._asdict()]


def test_a_kernel_gives_its_ptx(saxpy):
    assert "fma.rn.f32" in saxpy.ptx()


def test_a_structured_array_of_one_element_is_a_struct():
    kernel = kiln.compile(
        "struct P { int a; float b; }; __global__ void k(P) {}",
        "k",
        params={"p": {"type": "struct", "size": 8}},
    )
    kernel(np.array([(1, 2.0)], dtype=[("a", "i4"), ("b", "f4")]), grid=1, block=1)
    assert last_launch()["params"] == [struct.pack("if", 1, 2.0)]
    for dtype in ([("a", ">i4"), ("b", "f4")], [("a", "O")]):
        with pytest.raises(kiln.InvalidArgument, match="misread"):
            kernel(np.zeros(1, dtype), grid=1, block=1)
