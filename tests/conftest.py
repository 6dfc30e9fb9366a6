import os
import signal
from pathlib import Path

import pytest

# Before any of the package is imported. GPUPROF_PURE_PYTHON stays: it chooses the core that is tested.
for name in [name for name in os.environ if name.startswith(("GPUPROF_", "SGLANG_"))]:
    if name != "GPUPROF_PURE_PYTHON":
        del os.environ[name]

# A shell's background job and nohup ignore these, and the programs under test would inherit that.
for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)

pytest.register_assert_rewrite("tests.support", "tests.engines.servers")

from tests.support.models import save_tiny_llama  # noqa: E402
from tests.support.nvtx import NvtxListener  # noqa: E402
from tests.support.programs import IS_NATIVE, Project  # noqa: E402
from tests.support.rpd import Rpd  # noqa: E402


def pytest_runtest_setup(item):
    if item.get_closest_marker("native") and not IS_NATIVE:
        pytest.skip("the pure-Python core cannot keep this promise")


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def nvtx_listener(tmp_path):
    return NvtxListener(tmp_path)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture
def rpd(tmp_path):
    return Rpd(tmp_path / "trace.rpd")


@pytest.fixture(scope="session")
def real_traces():
    folder = Path(__file__).parents[2] / "shared" / "traces"
    if not folder.is_dir():
        pytest.skip("the public traces are not beside this checkout")
    return folder
