"""SGLang 0.5.4's server with a pipeline, which it can otherwise run only on a GPU."""

import runpy
import sys
from types import ModuleType

import torch

# The stages pass messages in GPU memory.
torch.cuda.current_device = lambda: "cpu"
torch.Tensor.cuda = lambda tensor, **_: tensor

# Off a GPU it replaces some of its layers with vLLM's. These hand its own back, which work in plain torch.
for name in ("activation", "layernorm"):
    module = sys.modules[f"vllm.model_executor.layers.{name}"] = ModuleType(name)
    module.__getattr__ = lambda layer, name=name: getattr(sys.modules.get(f"sglang.srt.layers.{name}"), layer)
sys.modules["vllm._custom_ops"] = ModuleType("_custom_ops")
sys.modules["vllm._custom_ops"].rotary_embedding = None

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
