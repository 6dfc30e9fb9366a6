"""SGLang 1.0.1's server with data-parallel attention, for which its plain torch back end lacks one method."""

import runpy

from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda backend: 1

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
