"""Without compilation, vLLM's CPU worker skips the run in which a later pipeline stage makes its buffers."""

from vllm.v1.worker.cpu_worker import CPUWorker


class PipelineWorker(CPUWorker):
    def determine_available_memory(self):
        self.model_runner.profile_run()
        return super().determine_available_memory()
