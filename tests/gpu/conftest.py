import pytest
import torch


@pytest.fixture(autouse=True)
def needs_a_gpu():
    assert torch.cuda.is_available(), "these tests need a CUDA or ROCm GPU, and a torch built for it"
