"""Every probe, resolved against the source in the makers' wheels."""

import ast
import functools
import zipfile

import pytest

from gpuprof_auto.inside.engines import sglang
from gpuprof_auto.inside.probes.tables import built_in_tables
from tests.engines.downloads import SGLANG_VERSIONS, WHEELS, wheel

pytestmark = pytest.mark.engines

TABLES = {table.engine: table for table in built_in_tables()}


@functools.cache
def module_body(engine, version, module):
    with zipfile.ZipFile(wheel(engine, version)) as archive:
        stem = module.replace(".", "/")
        name = next(
            (name for name in (f"{stem}.py", f"{stem}/__init__.py") if name in archive.NameToInfo), None
        )
        return ast.parse(archive.read(name)).body if name else []


def binds(node, name):
    if isinstance(node, ast.ImportFrom):
        return any((alias.asname or alias.name) == name for alias in node.names)
    if isinstance(node, ast.Assign):
        return any(getattr(target, "id", None) == name for target in node.targets)
    return getattr(node, "name", None) == name


def resolves(engine, version, location):
    body = module_body(engine, version, location.module)
    # Classes get __call__ from torch's Module, which is not in the wheel.
    for name in location.attribute.removesuffix(".__call__").split("."):
        node = next((node for node in body if binds(node, name)), None)
        if node is None:
            return False
        body = getattr(node, "body", [])
    return True


@pytest.mark.parametrize(("engine", "version"), WHEELS)
def test_every_probe_that_the_version_should_have_resolves(engine, version):
    expected = [probe for probe in TABLES[engine].probes if probe.expected_in(version)]
    assert [p.name for p in expected if not any(resolves(engine, version, at) for at in p.at)] == []
    assert any(probe.describe for probe in expected)


def test_every_forward_mode_of_sglang_is_known():
    homes = ["managers.controller.infer_batch", "managers.schedule_batch"]
    homes += ["model_executor.forward_batch_info", "model_executor.forward_mode"]
    modes = {
        member.targets[0].id
        for version in SGLANG_VERSIONS
        for home in homes
        for node in module_body("sglang", version, f"sglang.srt.{home}")
        if isinstance(node, ast.ClassDef) and node.name == "ForwardMode"
        for member in node.body
        if isinstance(member, ast.Assign)
    }
    assert modes == {*sglang.STAGE_OF_MODE, "IDLE", "DUMMY_FIRST", "PREBUILT", "DLLM_EXTEND"}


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
