import pytest

from tests.support.launchers import STEP, STEPS
from tests.support.programs import IS_NATIVE

pytestmark = pytest.mark.gpu


def test_the_native_core_was_built_for_this_python(project):
    project.write("main.py", STEP, "step()")
    assert (project.profile(STEPS).manifest["why_not_native"] is None) == IS_NATIVE
