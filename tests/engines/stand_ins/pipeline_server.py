"""SGLang 0.5.4's server. Its pipeline stages pass messages in GPU memory, which here is the CPU's."""

import runpy

import torch

torch.cuda.current_device = lambda: "cpu"
torch.Tensor.cuda = lambda tensor, **_: tensor

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
