"""Programs depend on every word of interface.txt. Words may be added to it, and never changed or removed."""

import re
from pathlib import Path

import pytest

from gpuprof_auto.outside.cli.main import gpuprof
from tests.released.interface import interface

COMMANDS = [["gpuprof-run"], ["gpuprof"], *(["gpuprof", name] for name in gpuprof.commands)]


def test_the_interface_is_the_pinned_one():
    pinned = Path(__file__).with_name("interface.txt").read_text().splitlines()
    assert [line.rstrip() for line in interface()] == pinned


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_help_leads_with_an_example_and_loads_none_of_the_work(project, command):
    done = project.run(*command, "--help", PYTHONPROFILEIMPORTTIME="1")
    assert re.match(r" {6}.*gpuprof", done.stdout.split("\n\n")[2])
    assert "| gpuprof_auto.outside.cli" in done.stderr
    assert not re.findall(r"\b(numpy|pyarrow|torch|outside\.finish)\b", done.stderr)
