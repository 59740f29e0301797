"""The Hadamard transform in float64, from its definition."""

import torch


def random_signs(width, device="cpu"):
    return (torch.randint(2, (width,), device=device) * 2 - 1).to(torch.int8)


def hadamard(x, block_size):
    """Of each run of `block_size` along the last dimension. Large blocks go in two factors."""
    inner = min(block_size, 64)
    runs = x.double().reshape(-1, block_size // inner, inner)
    return (_matrix(block_size // inner, x) @ runs @ _matrix(inner, x)).view(x.shape)


def _matrix(size, like):
    signs = [[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)]
    return torch.tensor(signs, dtype=torch.float64, device=like.device) / size**0.5
