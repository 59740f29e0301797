"""Models of real sizes with random weights, from a preset or any transformers config.

A preset's config may say how its model is published: `ternary_embeddings` for the embedding and
the head, and `hadamard_block_size` for a rotation of every packed matrix.
"""

import gc
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import nn

from bitlinear.architectures import DELTA_NET
from bitlinear.benchmark import workloads
from bitlinear.checkpoints.storage.extras import require
from bitlinear.packing import PackedTensor, scales_shape
from bitlinear.record import LayerRecord
from bitlinear.swap.candidates import Candidate
from bitlinear.swap.replace import install, module_for
from bitlinear.swap.selection import select_layers
from bitlinear.transforms import Hadamard

DTYPE = torch.bfloat16


def packed_model(source: str, layer_format: workloads.LayerFormat, device: torch.device) -> Any:
    model = _skeleton(source)
    block_size = getattr(model.config, "hadamard_block_size", None)
    selection = select_layers(model, embeddings=getattr(model.config, "ternary_embeddings", False))

    @cache
    def signs(width: int) -> torch.Tensor:
        return torch.randint(2, (width,), dtype=torch.int8) * 2 - 1

    def module(candidate: Candidate, packed: PackedTensor) -> Any:
        width = packed.shape[1]
        rotation = Hadamard(width, block_size, signs(width)) if block_size else None
        kind: Any = candidate.kind if candidate.kind in ("embedding", "experts") else "linear"
        activations = "float" if candidate in selection.embeddings else layer_format.activations
        record = LayerRecord.of(packed, activations, rotation, kind)
        return module_for(record, packed, candidate.module, rotation, DTYPE)

    modules: dict[Candidate, nn.Module] = {}
    with device:
        for candidate in (*_published(selection.layers), *selection.experts, *selection.embeddings):
            packed = _random_matrix(layer_format, candidate.shape)
            _give_bias_memory(candidate.module)
            first = modules[candidate] = module(candidate, packed)
            for other in candidate.tied:
                modules[other] = tied = module(other, packed)
                tied.tie_to(first)
    return _filled(model, modules, device, tie=not selection.embeddings)


def model_of(source: str, make_layer: Callable[[int, int], nn.Module], device: torch.device) -> Any:
    """With `make_layer(out, in)` for each of the decoder's linear layers."""
    model = _skeleton(source)
    with device:
        modules = {
            layer: make_layer(*layer.shape) for layer in _published(select_layers(model).layers)
        }
    return _filled(model, modules, device, tie=True)


def _published(layers: list[Candidate]) -> list[Candidate]:
    """Ternary models keep the delta rule's two small gates in floats."""
    return [layer for layer in layers if not layer.name.endswith(DELTA_NET.inputs[2:])]


def _skeleton(source: str) -> Any:
    transformers = require("transformers", "timing generation")
    gc.collect()
    config = transformers.AutoConfig.from_pretrained(workloads.presets().get(source, source))
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE)


def _filled(
    model: Any, modules: dict[Candidate, nn.Module], device: torch.device, tie: bool
) -> Any:
    """The float weights that `modules` replace never take memory."""
    for candidate in modules:
        empty = nn.Parameter(torch.empty(0, 0, 0, device="meta"))
        install(model, candidate.names, empty if candidate.kind == "experts" else nn.Identity())
    model.to_empty(device=device)
    for module in model.modules():  # transformers' own initialisation also fills RoPE's buffers
        model._init_weights(module)
    if tie:
        model.tie_weights()
    for candidate, module in modules.items():
        install(model, candidate.names, module)
    return model.eval()


def _give_bias_memory(module: nn.Module) -> None:
    if (bias := getattr(module, "bias", None)) is not None:
        module.bias = nn.Parameter(torch.zeros(bias.shape, dtype=DTYPE))


def _random_matrix(layer_format: workloads.LayerFormat, shape: tuple[int, int]) -> PackedTensor:
    bases, group_size, _ = layer_format
    trits = torch.randint(-1, 2, (bases, *shape), dtype=torch.int8)
    scales = (torch.rand(scales_shape(bases, shape, group_size)) + 0.5) / shape[1] ** 0.5
    return PackedTensor.from_ternary(trits, scales.half(), group_size)
