"""With a GPU these tests run Kiln's kernels. With none, they check the layer above the plans on
CPU tensors: each plan is made for a named card, and then PyTorch stands in for its kernels."""

import importlib.util

import pytest

if importlib.util.find_spec("torch") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def device(monkeypatch):
    import torch

    torch.manual_seed(0)
    if torch.cuda.is_available():
        return "cuda"
    import stand_in

    stand_in.install(monkeypatch)
    return "cpu"


@pytest.fixture
def in_bf16(device, monkeypatch):
    """Autocast on the GPU, as kiln.torch sees it."""
    import torch

    if device == "cuda":
        with torch.autocast("cuda", torch.bfloat16):
            yield
        return
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: True)
    monkeypatch.setattr(torch, "get_autocast_dtype", lambda _: torch.bfloat16)
    yield


@pytest.fixture
def gpu(device):
    if device != "cuda":
        pytest.skip("no GPU")
