"""With a GPU these tests run on it. Under bin/emulate with KILN_FAKE_UNIFIED=1 the same kernels are
registered for CPU tensors, and the emulator runs them."""

import importlib.util

import pytest

pytest.register_assert_rewrite("rewrites")

if importlib.util.find_spec("torch") is None:
    collect_ignore_glob = ["test_*.py"]
else:
    import rig  # before anything else imports kiln.torch
    import torch

    if rig.EMULATED:

        @pytest.fixture(autouse=True, scope="session")
        def private_cache():
            """The emulator's own cache stays, so the next version of PyTorch needn't compile."""

    elif not torch.cuda.is_available():
        collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def device():
    torch.manual_seed(0)
    return rig.DEVICE


@pytest.fixture
def in_bf16(device):
    with torch.autocast(device, torch.bfloat16):
        yield


@pytest.fixture
def sums_in_f32(device):
    """CUDA's autocast gives sums a type, also in a backward graph. The CPU's must be told to."""
    operator = torch.ops.aten.sum.dim_IntList

    def widened(x, dim, keepdim=False, *, dtype=None):
        with torch.autocast(device, enabled=False):
            return operator(x, dim, keepdim, dtype=dtype or torch.float32)

    with torch.library._scoped_library("aten", "IMPL") as library:
        if device == "cpu":
            library.impl(operator, widened, "AutocastCPU")
        yield


@pytest.fixture
def forced():
    with rig.kt.enabled(force=True):
        yield


@pytest.fixture
def gpu(device):
    if device != "cuda":
        pytest.skip("no GPU")


@pytest.fixture
def fresh_compiler(tmp_path_factory, monkeypatch):
    from torch._inductor import config

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "inductor"))
    torch.compiler.reset()
    # Or else Inductor builds a program for each of the CPU's instruction sets.
    with config.patch({"cpp.vec_isa_ok": True}), torch.backends.cudnn.flags(True, allow_tf32=False):
        yield
