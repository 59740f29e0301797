"""The kernels of generation compile for every GPU. Needs NVRTC, but no GPU."""

import re
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from forced import BFLOAT
from test_fused_layers import packed_model
from test_mixers import attention_spec, delta_spec
from tiny_decoders import engine_logits

from bitlinear.backends.cuda import compiler
from bitlinear.backends.cuda.decoder.attention import CudaAttention
from bitlinear.backends.cuda.decoder.body import MixerMemory
from bitlinear.backends.cuda.decoder.delta import CudaDeltaNet
from bitlinear.backends.cuda.decoder.head import Screen, ScreenedHead
from bitlinear.backends.cuda.decoder.sampling import CudaSampler
from bitlinear.backends.cuda.interface import KNOWN_HARDWARE
from bitlinear.backends.decoder import Sequences

pytest.importorskip("cuda.bindings.nvrtc")


@pytest.mark.parametrize("hardware", KNOWN_HARDWARE.values(), ids=KNOWN_HARDWARE)
def test_mixers_and_sampler_compile_without_spills_at_the_largest_heads(hardware):
    kernels = set()
    gpu = SimpleNamespace(hardware=hardware, load=lambda kernel: kernels.add(kernel) or Mock())
    sequences = Sequences(*torch.zeros(2, 1, dtype=torch.int64))
    common = (sequences, BFLOAT, gpu, MixerMemory(2, torch.device("cpu")))
    CudaAttention(attention_spec("cpu", BFLOAT, 24, 4, 256, 64, True)[0], *common)
    CudaDeltaNet(delta_spec("cpu", BFLOAT, 16, 48, 128, 128)[0], *common)
    CudaSampler(None, gpu, sequences, 248320).choose(torch.zeros(1, 248320))
    assert len(kernels) == 9
    for kernel in kernels:
        assert kernel.shared_bytes <= hardware.shared_bytes
        log = compiler.compile_source(kernel.source, compiler.architecture(hardware.capability)).log
        assert "warning" not in log and " 0 bytes spill stores" in log, log


@pytest.mark.filterwarnings("ignore:.*ruin")
@pytest.mark.parametrize("hardware", KNOWN_HARDWARE.values(), ids=KNOWN_HARDWARE)
def test_products_experts_and_the_head_compile(hardware):
    kernels = {}

    def load(kernel):
        kernels.setdefault(kernel.name.removeprefix("bitlinear_"), kernel)
        return Mock()

    gpu = SimpleNamespace(hardware=hardware, load=load, tensor_map=Mock())
    for name in ("rotated", "experts"):
        model = packed_model(name, "cpu", torch.bfloat16)
        engine_logits(model, gpu, torch.zeros(1, 2, dtype=torch.int64), [1], steps=1)
    head = ScreenedHead(torch.zeros(8, 2560, dtype=torch.bfloat16), gpu)
    head.refresh()
    head.logits(torch.zeros(16, 2560, dtype=torch.bfloat16), Screen(torch.ones(())))
    has_one_bit_mma = hardware.capability < (10, 0)
    for name in (
        *["stream_gemv"] * has_one_bit_mma,
        *("row_pass", "lookup", "int8_gemv"),
        *("gemv_narrow", "grouped_gemv", "experts_choose", "experts_combine"),
        *("copy_head", "bound_logits", "exact_logits"),
    ):
        arch = compiler.architecture(hardware.capability)
        log = compiler.compile_source(kernels[name].source, arch).log
        assert "warning" not in log, log
        assert int(re.search(r"(\d+) bytes spill stores", log)[1]) <= 64, log
