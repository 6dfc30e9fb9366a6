import pytest
import torch


@pytest.fixture(autouse=True)
def needs_a_gpu(request):
    if request.node.get_closest_marker("gpu"):
        assert torch.cuda.is_available(), "these tests need a CUDA or ROCm GPU, and a torch built for it"
