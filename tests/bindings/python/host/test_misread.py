"""Arguments whose memory a kernel would misread are converted or refused."""

import shutil
import struct
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from fake import Interface, aligned, array, last_launch

import kiln
from kiln import conv

SOURCE = "__global__ void pair(const float* x, float* y, int n) {}"
COUNTED = {"x": "const f32*[n]", "y": "f32*[1]", "n": "i32"}


def pair(**description):
    return kiln.compile(SOURCE, "pair", grid=1, block=1, **description)


def permuted(shape, order):
    """An array of this shape whose axes lie in memory in this order."""
    return Interface(aligned([shape[axis] for axis in order]).transpose(np.argsort(order)))


def transposed():
    return permuted((3, 4), (1, 0))


def channels_last(channels=3):
    return permuted((2, channels, 4, 5), (0, 2, 3, 1))


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (transposed(), array((3, 4))),
        (array((3, 4)), transposed()),
        (transposed(), array(12)),
        (transposed(), array(3)),
        (channels_last(), array((2, 6, 4, 5))),
        (channels_last(), array(120)),
        (channels_last(), permuted((2, 3, 4, 5), (3, 2, 1, 0))),
    ],
)
def test_runs_in_different_orders_are_refused(x, y):
    with pytest.raises(kiln.InvalidArgument, match="different orders"):
        pair(params=COUNTED)(x, y, 12)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (transposed(), transposed()),
        (transposed(), array(1)),
        (array((3, 4)), array((2, 6))),
        (channels_last(), channels_last(6)),
        (channels_last(), array(3)),
        (channels_last(), array((1, 3, 1, 1))),
    ],
)
def test_runs_in_one_order_are_taken(x, y):
    pair(params=COUNTED)(x, y, 12)
    assert last_launch()["params"][:2] == [x.pointer, y.pointer]


@pytest.mark.parametrize("description", [{}, {"params": {"x": "f32*", "y": "f32*", "n": "i32"}}])
def test_with_no_count_a_transposed_array_needs_its_stride_passed(description):
    x, y = transposed(), array((3, 4))
    with pytest.raises(kiln.InvalidArgument, match=r"strides \(1, 3\)"):
        pair(**description)(x, y, 12)
    pair(**description)(x, y, 3)
    assert last_launch()["params"][0] == x.pointer


def test_with_no_params_the_symbol_gives_the_types():
    scale = kiln.compile("__global__ void scale(double*, double) {}", "scale", grid=1, block=1)
    for x in array(1, np.float64), array(8, np.uint8):
        scale(x, 2)
        assert last_launch()["params"] == [x.pointer, struct.pack("d", 2)]
    with pytest.raises(kiln.InvalidArgument, match=r"is double\*, but f32\* was given"):
        scale(array(2), 2)


def test_the_params_of_an_extern_c_kernel_are_checked():
    with pytest.raises(kiln.Error, match="is i32 in the signature, but 'float'"):
        kiln.compile('extern "C" __global__ void k(float a) {}', "k", params={"a": "i32"})


class Tensor:
    """The members of PyTorch's that Kiln reads."""

    is_cuda, device, shape = True, SimpleNamespace(index=0), (4,)

    def __init__(self, lazy=None, dtype="float32", start=None):
        self.lazy, self.dtype = lazy, dtype
        self.start = aligned(16).ctypes.data if start is None else start

    def is_neg(self):
        return self.lazy == "neg"

    def is_conj(self):
        return self.lazy == "conj"

    def element_size(self):
        return np.dtype(self.dtype).itemsize

    def stride(self):
        return (1,)

    def storage_offset(self):
        return 4

    def data_ptr(self):
        return self.start + self.storage_offset() * self.element_size()


@pytest.mark.parametrize(
    ("tensor", "words"),
    [
        (Tensor("neg"), "resolve_neg"),
        (Tensor("conj", "complex64"), "resolve_conj"),
        (Tensor(start=0), "no memory of its own"),
    ],
)
def test_tensors_whose_memory_is_not_their_values(tensor, words, monkeypatch):
    cuda = SimpleNamespace(current_stream=lambda _: SimpleNamespace(cuda_stream=0))
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    pair()(Tensor(), Tensor(dtype="complex64"), 4)
    with pytest.raises(kiln.InvalidArgument, match=words):
        pair()(tensor, Tensor(), 4)
    with pytest.raises(kiln.InvalidArgument, match=words):
        kiln.TensorMap.tiled(tensor, 4)
    if tensor.dtype == "float32":
        assert conv.Tensor.of(tensor).shape == (4,)


def test_an_old_pytorch_names_its_float8_types(monkeypatch):
    cuda = SimpleNamespace(current_stream=lambda _: SimpleNamespace(cuda_stream=0))
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(Tensor, "element_size", lambda _: 1)
    tensors = Tensor(dtype="torch.float8_e4m3fn"), Tensor(dtype="torch.float8_e5m2")
    assert [conv.Tensor.of(tensor).type for tensor in tensors] == ["e4m3", "e5m2"]


def test_loads_of_one_path_share_variables_until_it_is_edited(tmp_path):
    folder = tmp_path / "table.kpack"
    folder.mkdir()
    kernels = ", ".join(f'{{"name": "{name}", "source": "k.cu"}}' for name in "ab")
    (folder / "pack.json").write_text(f'{{"format": 1, "kernels": [{kernels}]}}')
    source = """__constant__ int table;
    __global__ void a(int* out) { *out = table; }
    __global__ void b(int* out) { *out = -table; }"""
    (folder / "k.cu").write_text(source)
    (tmp_path / "link").symlink_to(folder)
    shutil.copytree(folder, tmp_path / "copy")

    kiln.load(folder, "a").write_variable("table", np.int32(7))
    (folder / "output.npy").touch()
    with pytest.raises(kiln.Error, match="no kernel 'c'"):
        kiln.load(folder, "c")
    for path, name in (folder, "a"), (folder / "pack.json", "b"), (str(tmp_path / "link"), "b"):
        assert kiln.load(path, name).read_variable("table") == struct.pack("i", 7)
    assert kiln.load(tmp_path / "copy", "a").read_variable("table") == bytes(4)

    (folder / "k.cu").write_text(source.replace("int table", "long long table"))
    assert kiln.load(folder, "a").read_variable("table") == bytes(8)
