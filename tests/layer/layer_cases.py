"""The few layers that these tests share, since each new kind compiles a kernel."""

import torch
from reference import random_case

BF16 = torch.bfloat16


def ragged_case(device, activations="float"):
    return random_case(37, 201, 2, 64, activations, bias_dtype=torch.float32, device=device)


def square_case(device, activations="float"):
    """Keeps its input's size, so that it can be chained."""
    return random_case(512, 512, 1, "row", activations, device=device, scale=1 / 15)
