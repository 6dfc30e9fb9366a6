"""Both engines use Ray only with GPUs. This lets a CPU worker take one that its node claims to have."""

import wrapt


@wrapt.when_imported("torch.cuda")
def choose_no_device(cuda):
    cuda.set_device = lambda device: None


@wrapt.when_imported("vllm.platforms.cpu")
def ask_ray_for_gpus(cpu):
    cpu.CpuPlatform.ray_device_key = "GPU"
