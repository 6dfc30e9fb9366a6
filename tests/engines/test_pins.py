"""Installing us into an engine's environment changes none of its packages."""

from importlib.metadata import distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.engines.downloads import ENVIRONMENTS

pytestmark = pytest.mark.engines


@pytest.mark.parametrize("pins", sorted(Path(__file__).with_name("pins").iterdir()), ids=lambda p: p.stem)
def test_every_pin_still_holds(pins):
    folders = [str(folder) for folder in (ENVIRONMENTS / pins.stem).glob("lib/*/site-packages")]
    installed = {canonicalize_name(found.name): found.version for found in distributions(path=folders)}
    wanted = [Requirement(line) for line in pins.read_text().splitlines() if line[:1].isalpha()]
    assert "gpuprof-auto" in installed and len(wanted) > 50
    assert [pin for pin in wanted if installed[canonicalize_name(pin.name)] not in pin.specifier] == []
