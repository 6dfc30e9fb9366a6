"""SGLang 1.0.1's server with data-parallel attention, for which its plain torch back end lacks one method."""

import runpy

from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.managers.schedule_batch import ScheduleBatch

TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda backend: 1


def mix_and_tell(batch, running, mix=ScheduleBatch.mix_with_running):
    """No metric of the server counts these tokens."""
    print(f"mixed in {len(running.reqs)} decode tokens", flush=True)
    mix(batch, running)


ScheduleBatch.mix_with_running = mix_and_tell

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
