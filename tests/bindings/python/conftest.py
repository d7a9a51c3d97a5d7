import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[3] / "examples/python"))

SKIPPED = 77  # what CTest takes for a skip


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KILN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


def pytest_sessionfinish(session, exitstatus):
    """A run in which everything was skipped has not passed."""
    if hasattr(session.config, "workerinput"):
        return
    passed = session.config.pluginmanager.get_plugin("terminalreporter").stats.get("passed")
    if exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED) and not passed:
        session.exitstatus = SKIPPED
