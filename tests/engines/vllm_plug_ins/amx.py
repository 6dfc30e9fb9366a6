"""On a processor with AMX, vLLM's CPU attention dies of SIGILL unless something has asked Linux for it."""

import torch

torch.cpu._init_amx()
