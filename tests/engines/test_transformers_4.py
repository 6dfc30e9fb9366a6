"""Transformers 4.57, which the SGLang 0.5.4 environment holds."""

import pytest

from tests.engines import sglang
from tests.support import transformers_programs as programs

pytestmark = pytest.mark.engines


def test_generate(project, tiny_llama):
    programs.check_generate(project, tiny_llama, **sglang.environment("0.5.4"))


def test_continuous_batching(project, tiny_llama):
    programs.check_continuous_batching(project, tiny_llama, **sglang.environment("0.5.4"))
