"""max_pause on a real engine whose ranks share collectives but not batches."""

import pytest

from tests.engines import sglang
from tests.engines.modes import variant
from tests.support.pieces import pieces_by_process
from tests.support.programs import RunFolder

pytestmark = [pytest.mark.engines, pytest.mark.exhaustive]


def test_a_busy_rank_and_its_idle_peer_cut_a_window_at_the_same_steps(tiny_llama, tmp_path):
    run = RunFolder(tmp_path / "run")
    qwen = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "head_dim": 64}
    model = variant(tiny_llama, tmp_path / "qwen", **qwen)
    launcher = ["gpuprof-run", "-o", run.directory, "--capture=decode:100:max_pause=0.3:max_pieces=1"]
    flags = ["--tp=2", "--attn-dp-size=2", "--load-format=dummy"]
    with sglang.serving("1.0.1", model, tmp_path, flags, launcher) as server:
        server.generate([5, 6, 7], 110, routed_dp_rank=0)
        server.stop()
    assert run.captured() == [("complete", list(range(2, 102)))] * 2
    busy, idle = pieces_by_process(run)
    assert busy == idle and len(busy) > 1
