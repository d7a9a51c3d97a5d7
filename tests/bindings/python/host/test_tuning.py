import struct

import numpy as np
import pytest
from fake import array, last_launch

import kiln

SOURCE = """
namespace filters { __constant__ float table[3]; }
template <class T, int Tile>
__global__ void scale(T* x, T by, int n) {
  static_assert(Tile != 96);
  x[0] = by * filters::table[n];
}
"""
SCALE = {
    "name": "scale",
    "entry": "scale<${T}, ${tile}>",
    "templates": {"T": np.float32},
    "tunables": {"tile": range(32, 161, 32)},
    "constraints": "tile <= 128",
    "params": {"x": "${T}*[n]", "by": "${T}", "n": "i32"},
    "grid": "cdiv(n, tile)",
    "block": "tile",
}


@pytest.fixture
def pack():
    return kiln.Pack.from_source(SOURCE, [SCALE])


@pytest.fixture
def manager():
    return kiln.Manager(cache_dir="off")


@pytest.mark.parametrize("f64", ["f64", "double", np.float64, np.dtype("f8")])
def test_template_arguments_choose_the_signature(pack, f64):
    scale = kiln.default_manager().get(pack, "scale", {"T": f64, "tile": np.int32(64)})
    scale(array(100, np.float64), 0.1, 100)
    assert (last_launch()["params"][1], last_launch()["grid"]) == (struct.pack("d", 0.1), [2, 1, 1])
    with pytest.raises(kiln.InvalidArgument, match=r"f64\*"):
        scale(array(100), 0.1, 100)


def test_bad_template_arguments(pack):
    with pytest.raises(TypeError, match=r"1\.5"):
        pack.specialize("scale", {"T": 1.5})
    with pytest.raises(kiln.Error, match="tiles"):
        pack.specialize("scale", {"tiles": 32})


def test_variables(pack, manager):
    scale = manager.get(pack, "scale")
    scale.write_variable("filters::table", np.arange(6, dtype=np.float32)[::2])
    assert scale.read_variable("filters::table") == struct.pack("3f", 0, 2, 4)
    assert scale.variables()["filters::table"][1:] == (12, True)
    with pytest.raises(kiln.InvalidArgument, match="24"):
        scale.write_variable("filters::table", np.zeros(3))
    with pytest.raises(TypeError, match="list"):
        scale.write_variable("filters::table", [1, 2, 3])


def test_tune_then_choose(pack, manager):
    x, progress = array(500), []
    assert manager.choose(pack, "scale", 2.0, 500).match == "default"
    with pytest.raises(kiln.InvalidArgument, match="needs 501"):
        manager.tune(pack, "scale", x, 2.0, 501)
    trials = manager.tune(pack, "scale", x, 2.0, 500, progress=lambda *at: progress.append(at))
    statuses = {trial.tunables["tile"]: trial.status for trial in trials}
    assert statuses == {32: "ok", 64: "ok", 96: "failed", 128: "ok"}
    assert "static assertion" in trials[-1].message
    assert progress[:4] == [(done, 4) for done in range(4)]

    exact = manager.choose(pack, "scale", x, 2.0, 500)
    assert (exact.match, exact.tunables) == ("exact", trials[0].tunables)
    exact.kernel(x, 2.0, 500)
    assert last_launch()["block"][0] == exact.tunables["tile"]
    assert manager.choose(pack, "scale", 2.0, 400).match == "nearest"


def test_an_interrupt_ends_the_search(pack, manager):
    def interrupt(done, _total):
        if done > 0:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        manager.tune(pack, "scale", array(8), 2.0, 8, progress=interrupt)
    assert manager.choose(pack, "scale", 2.0, 8).match == "default"
