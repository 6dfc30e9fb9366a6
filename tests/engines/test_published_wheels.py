"""Every probe, resolved against the source in the makers' wheels."""

import ast
import functools
import zipfile

import pytest

from gpuprof_auto.engines import sglang
from gpuprof_auto.outside.doctor.sources import SourceCode
from gpuprof_auto.settings.engine_tables import built_in_tables
from tests.engines.downloads import SGLANG_VERSIONS, WHEELS, wheel

pytestmark = pytest.mark.engines

TABLES = {table.engine: table for table in built_in_tables()}


@functools.cache
def sources(engine, version):
    archive = zipfile.ZipFile(wheel(engine, version))
    return SourceCode(lambda name: archive.read(name) if name in archive.NameToInfo else None)


def resolves(engine, version, location):
    return sources(engine, version).defines(location)


@pytest.mark.parametrize(("engine", "version"), WHEELS)
def test_every_probe_that_the_version_should_have_resolves(engine, version):
    expected = [probe for probe in TABLES[engine].probes if probe.expected_in(version)]
    assert [p.name for p in expected if not any(resolves(engine, version, at) for at in p.at)] == []
    assert any(probe.describe or probe.phase for probe in expected)


def test_every_forward_mode_of_sglang_is_known():
    homes = ["managers.controller.infer_batch", "managers.schedule_batch"]
    homes += ["model_executor.forward_batch_info", "model_executor.forward_mode"]
    modes = {
        member.targets[0].id
        for version in SGLANG_VERSIONS
        for home in homes
        for node in sources("sglang", version).statements(f"sglang.srt.{home}")
        if isinstance(node, ast.ClassDef) and node.name == "ForwardMode"
        for member in node.body
        if isinstance(member, ast.Assign)
    }
    assert modes == {*sglang.STAGE_OF_MODE, "DLLM_EXTEND"}


@pytest.mark.parametrize("version", SGLANG_VERSIONS)
def test_every_speculative_worker_of_sglang_is_device_work(version):
    files = [name for name in zipfile.ZipFile(wheel("sglang", version)).namelist() if "/speculative/" in name]
    modules = [name.removesuffix(".py").replace("/", ".") for name in files if name.endswith(".py")]
    workers = {
        f"{module}:{node.name}.{method.name}"
        for module in modules
        for node in sources("sglang", version).statements(module)
        if isinstance(node, ast.ClassDef)
        for method in node.body
        if getattr(method, "name", "").startswith("forward_batch_") and method.name.endswith("_generation")
    }
    assert bool(workers) == (version >= "0.4")
    assert workers <= {str(at) for probe in TABLES["sglang"].probes if probe.device_work for at in probe.at}


@pytest.mark.parametrize("engine", TABLES)
def test_every_location_exists_in_some_version(engine):
    versions = [version for name, version in WHEELS if name == engine]
    locations = {
        at
        for p in TABLES[engine].probes
        for at in p.at + p.emitted_if + p.nvtx_emitted_if + p.step_emitted_if + p.step_nvtx_emitted_if
    }
    assert [
        str(at) for at in locations if not any(resolves(engine, version, at) for version in versions)
    ] == []
