"""A pytest plugin for racecheck, which aborts in cuBLAS's bfloat16 products on an H100.

It does so with none of our kernels loaded (CUDA 13.0), so dense layers are computed another way.
"""

from functools import partial

import torch
import torch.nn.functional as F


def linear(x, weight, bias=None):
    y = (x.float().unsqueeze(-2) * weight.float()).sum(-1)
    return (y if bias is None else y + bias).to(x.dtype)


def addmm(bias, x, other, *, out=None):
    wide = torch.promote_types(x.dtype, torch.float32)
    y = x.to(wide) @ other.to(wide) + bias
    return y.to(x.dtype) if out is None else out.copy_(y)


F.linear, torch.addmm, torch.mm = linear, addmm, partial(addmm, 0)
torch.backends.cuda.enable_cudnn_sdp(False)
