"""The engines' tables on the GPU double. Small programs stand where the engines' modules would."""

import pytest

from tests.support.gpu_double import gpu_double

# Each kernel is far longer than the host takes for a step, so the GPU never waits within one.
GPU = """
    from __main__ import gpu
    from types import SimpleNamespace as Fields
    from tests.support.gpu_double.cuda import Kernel, Stream
    own_stream = Stream(gpu, 0, 1)
    def launch(ms): gpu.launch(Kernel("kernel", ms * 10**6))
"""


def serve(project, module):
    project.write("main.py", gpu_double(), f"import {module} as engine; engine.serve(); gpu.synchronize()")
    (log,) = project.profile().step_logs
    return log


def assert_on_the_gpu_for(log, least_ms):
    """No upper bound: a busy host can only add to it."""
    assert len(log.steps) == 3 and (log.steps["device_ns"] >= 0.999e6 * least_ms).all()


def test_sglang_drafts_before_it_verifies_and_a_draft_graph_does_not_count(project):
    project.write("stage.py", GPU)
    project.write(
        "sglang/srt/model_executor/runner/decode_cuda_graph_runner.py",
        """
        from stage import *
        class DecodeCudaGraphRunner:
            def __init__(self, is_draft): self.model_runner = Fields(is_draft_worker=is_draft)
            def execute(self): pass
        """,
    )
    project.write(
        "sglang/srt/managers/tp_worker.py",
        "from stage import *\nclass TpModelWorker:\n    def forward_batch_generation(self): launch(70)",
    )
    project.write(
        "sglang/srt/speculative/dflash_worker_v2.py",
        """
        from stage import *
        from sglang.srt.managers.tp_worker import TpModelWorker
        from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner
        class DFlashWorkerV2:
            speculative_num_draft_tokens = 4
            def forward_batch_generation(self, batch):
                DecodeCudaGraphRunner(is_draft=True).execute(), launch(30)
                if batch.forward_iter == 2:
                    DecodeCudaGraphRunner(is_draft=False).execute()
                TpModelWorker().forward_batch_generation()
        """,
    )
    project.write(
        "sglang/srt/managers/scheduler.py",
        """
        from stage import *
        from sglang.srt.speculative.dflash_worker_v2 import DFlashWorkerV2
        class Scheduler:
            forward_ct, draft_worker = 0, DFlashWorkerV2()
            def run_batch(self, batch):
                batch.forward_iter = self.forward_ct = self.forward_ct + 1
                with gpu.stream(own_stream):
                    self.draft_worker.forward_batch_generation(batch)
            def process_batch_result(self, batch, result): pass

        def serve():
            scheduler, mode, requests = Scheduler(), Fields(_name_="DECODE"), [Fields(rid="a")] * 8
            batches = [Fields(forward_mode=mode, reqs=requests, seq_lens_sum=99) for _ in range(3)]
            for batch in batches:
                scheduler.run_batch(batch)
            for batch, accepted in zip(batches, (12, 0, 24)):
                scheduler.process_batch_result(batch, Fields(num_correct_drafts=accepted))
        """,
    )
    log = serve(project, "sglang.srt.managers.scheduler")
    assert_on_the_gpu_for(log, 100)
    assert log.steps[["tokens", "graph_replays"]].tolist() == [(32, 0), (32, 1), (32, 0)]
    results = log.of_steps("results", log.steps)
    assert results[["produced", "drafted"]].tolist() == [(20, 24), (8, 24), (32, 24)]


def test_vllm_waits_after_its_launches_and_piecewise_graphs_do_not_count(project):
    project.write("stage.py", GPU)
    project.write(
        "vllm/forward_context.py",
        """
        from stage import *
        modes = iter(["FULL", "PIECEWISE", "NONE"])
        def get_forward_context(): return Fields(cudagraph_runtime_mode=Fields(_name_=next(modes)))
        """,
    )
    project.write(
        "vllm/v1/worker/gpu_model_runner.py",
        """
        import torch, vllm.forward_context
        from contextlib import suppress
        from stage import *
        class GPUModelRunner:
            def execute_model(self): self._model_forward()
            def _model_forward(self):
                with suppress(Exception):  # without CUDA, only our wrapper of it runs
                    torch.cuda.CUDAGraph.replay(None)
                launch(70)
            def _sample(self): launch(10)
            def propose_draft_token_ids(self): launch(20)
        """,
    )
    project.write(
        "vllm/v1/worker/gpu_worker.py",
        """
        import time
        from stage import *
        from vllm.v1.worker.gpu_model_runner import GPUModelRunner
        class Worker:
            runner = GPUModelRunner()
            def execute_model(self, output): self.runner.execute_model()
            def sample_tokens(self):
                self.runner._sample(), self.runner.propose_draft_token_ids(), self.wait()
                return Fields(sampled_token_ids=[[7, 8]])
            def wait(self):
                print(time.monotonic_ns(), file=open("waits", "a"))
                gpu.synchronize()

        def serve():
            running = Fields(req_ids=["a"], num_computed_tokens=[9], num_output_tokens=[1])
            for _ in range(3):
                Worker().execute_model(Fields(
                    num_scheduled_tokens={"a": 4}, total_num_scheduled_tokens=4, finished_req_ids=(),
                    scheduled_new_reqs=[], scheduled_spec_decode_tokens={"a": [1, 2, 3]},
                    scheduled_cached_reqs=running,
                ))
                Worker().sample_tokens()
        """,
    )
    log = serve(project, "vllm.v1.worker.gpu_worker")
    assert_on_the_gpu_for(log, 100)
    waits_ns = list(map(int, (project.path / "waits").read_text().split()))
    assert (log.of_steps("device_steps", log.steps)["launched_ns"] < waits_ns).all()
    assert log.steps["graph_replays"].tolist() == [1, 0, 0]
    assert log.of_steps("results", log.steps)[["produced", "drafted"]].tolist() == [(2, 3)] * 3


@pytest.mark.parametrize("has_model_runner", [True, False])
def test_transformers_computes_on_a_stream_of_its_own(project, has_model_runner):
    folder = "transformers/generation/continuous_batching"
    project.write("transformers/__init__.py")
    project.write("stage.py", GPU)
    project.write(
        f"{folder}/model_runner.py",
        """
        from stage import *
        buffers = Fields(compute_stream=own_stream, requests_in_batch=[Fields(
            initial_tokens=[1], query_length=1, position_offset=5
        )])
        def compute():
            with gpu.stream(own_stream):
                launch(100)
        class ModelRunner:
            inputs_and_outputs = buffers
            def compute_batch(self): compute()
        """,
    )
    project.write(
        f"{folder}/continuous_api.py",
        f"""
        from .model_runner import ModelRunner, buffers, compute
        class ContinuousBatchProcessor:
            inputs_and_outputs = buffers
            if {has_model_runner}:
                model_runner = ModelRunner()
            def _generation_step(self): self.model_runner.compute_batch() if {has_model_runner} else compute()
        class ContinuousBatchingManager:
            batch_processor = ContinuousBatchProcessor()
            def _generation_step(self): self.batch_processor._generation_step()

        def serve():
            for _ in range(3):
                ContinuousBatchingManager()._generation_step()
        """,
    )
    assert_on_the_gpu_for(serve(project, f"{folder.replace('/', '.')}.continuous_api"), 100)
