import ast
import inspect
import os
import pickle
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import row_sums
import tma_copy
from fake import array, last_launch

import kiln

FILL = "__global__ void fill(int* out) { *out = VALUE; }"


def test_importing_starts_no_driver_and_no_framework():
    check = """
import sys, kiln, kiln.conv
maps = open("/proc/self/maps").read()
assert "libkiln" in maps and "libcuda" not in maps and "nvrtc" not in maps, maps
assert not {"torch", "numpy", "cupy"} & sys.modules.keys()
"""
    driver = Path(os.environ["KILN_PROBE"]).parents[1] / "tests/support"
    assert (driver / "libcuda.so.1").exists()
    environment = os.environ | {"LD_LIBRARY_PATH": str(driver)}
    subprocess.run([sys.executable, "-c", check], env=environment, check=True)


def test_options_and_headers_reach_the_compiler_and_images_can_be_loaded(tmp_path):
    (tmp_path / "far.h").write_text("#define VALUE (NEAR + FLAG)\n")
    pack = kiln.Pack.from_source(
        '#include "near.h"\n#include "far.h"\n' + FILL,
        ["fill"],
        options=["-DFLAG=1"],
        headers={"near.h": "#define NEAR 2"},
        include_dirs=[tmp_path],
    )
    first = kiln.Manager(cache_dir=tmp_path / "cache").compile(pack, "fill", "sm_90")
    manager = kiln.Manager(cache_dir=tmp_path / "cache")
    again = manager.compile(pack, "fill", "sm_90")
    assert (first.origin, again.origin, again.image) == ("compiler", "disk_cache", first.image)
    assert (manager.statistics().compiles, manager.statistics().disk_hits) == (0, 1)

    built = kiln.Pack.from_image(first.image, [{"name": "fill", "entry": first.symbol}])
    kiln.Manager(jit=False).get(built, "fill")(None, grid=1, block=1)
    assert last_launch()["symbol"] == "_Z4fillPi"


def test_errors_carry_their_code_and_survive_pickling():
    with pytest.raises(kiln.CompileError, match='"VALUE" is undefined'):
        kiln.compile(FILL, "fill")
    with pytest.raises(kiln.Error, match="nowhere") as caught:
        kiln.Pack.open("nowhere.kpack")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.code, copy.driver_result, str(copy)) == ("not found", None, str(caught.value))
    with pytest.raises(kiln.Error, match="blocks"):
        kiln.compile(FILL, "fill", blocks=1)
    with pytest.raises(kiln.InvalidArgument, match="debug"):
        kiln.Manager(debug="all")


def test_other_threads_run_during_a_compile():
    manager = kiln.Manager(cache_dir="off")
    pack = kiln.Pack.from_source("#include <cuda_fp16.h>\n" + FILL, "fill", options=["-DVALUE=1"])
    worker = threading.Thread(target=manager.get, args=(pack, "fill"))
    ticks = 0
    worker.start()
    while worker.is_alive():
        time.sleep(0.001)
        ticks += 1
    assert manager.statistics().compiles == 1
    assert ticks > 5


def test_devices_and_libraries():
    assert kiln.device_info(0) == kiln.device_info("h100")
    assert kiln.device_info(0).arch == "sm_90a"
    assert kiln.compiler_info().major >= 12
    with pytest.raises(kiln.Error):
        kiln.device_info(kiln.device_count())


def declared(body):
    return {node.name: node for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)}


def parameters(function):
    arguments = function.args
    return [[a.arg for a in group] for group in (arguments.args, arguments.kwonlyargs)]


def test_the_stubs_name_what_the_extension_has():
    def compare(real, body):
        stubs = declared(body)
        assert {name for name in vars(real) if name[0] != "_"} == {n for n in stubs if n[0] != "_"}
        for name, stub in stubs.items():
            member = getattr(real, name)
            if inspect.isclass(member):
                compare(member, stub.body)
            elif signatures := getattr(member, "__nb_signature__", None):
                text = signatures[0][0].replace("\\", "").replace("= =", "= ")
                built = ast.parse(text.rsplit(" -> ", 1)[0] + ": ...").body[0]
                assert parameters(built) == parameters(stub), name

    compare(kiln._kiln, ast.parse(Path(kiln.__file__).with_name("_kiln.pyi").read_text()).body)


def test_the_examples_compile_and_launch():
    row_sums.build()(array((5, 9)), array(5), 5, 9)
    assert last_launch()["grid"] == [5, 1, 1]
    tma_copy.copy(array((100, 200)), array((100, 200)), (100, 200))
    assert last_launch()["grid"] == [4, 4, 1]
