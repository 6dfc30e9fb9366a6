import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support", "tests.engines.servers")

from tests.support.models import save_tiny_llama  # noqa: E402
from tests.support.nvtx import NvtxListener  # noqa: E402
from tests.support.programs import Project  # noqa: E402
from tests.support.rpd import Rpd  # noqa: E402

for name in [name for name in os.environ if name.startswith(("GPUPROF_", "SGLANG_"))]:
    del os.environ[name]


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
