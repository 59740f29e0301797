"""Loading a packed model into vLLM. Importing this registers the loader."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from bitlinear.checkpoints import open_checkpoint
from bitlinear.checkpoints.storage.manifest import QUANT_METHOD
from bitlinear.checkpoints.storage.stored import Checkpoint
from bitlinear.integrations.vllm.experts import ExpertsMethod
from bitlinear.integrations.vllm.limits import check_options
from bitlinear.integrations.vllm.linear import LinearMethod, PackedMethod, VocabularyMethod
from bitlinear.integrations.vllm.warm_up import compile_kernels
from bitlinear.packed_module import PackedModule
from bitlinear.text import some_of


class _Binding:
    """Which of a checkpoint's matrices each of vLLM's layers takes."""

    def __init__(self, checkpoint: Checkpoint, quant_config: Any, config: Any) -> None:
        self.checkpoint, self._quant_config = checkpoint, quant_config
        self._tied = getattr(config, "tie_word_embeddings", False)
        self._tables: dict[object, PackedModule] = {}
        self._embedding = next(
            (name for name, layer in checkpoint.layers.items() if layer.record.kind == "embedding"),
            None,
        )
        self.taken: set[str] = set()

    def method_for(self, layer: Any, prefix: str) -> Any:
        method = self._packed_method(layer, prefix)
        if method is None:
            return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
        self.taken.update(method.names)
        return method

    def floats(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The tensors that are left for vLLM's own loading."""
        for key, stored in self.checkpoint.tensors.items():
            owner = key.removesuffix(".weight").partition(".input_transform.")[0]
            if owner not in self.taken and owner not in self.checkpoint.layers:
                yield key, stored.read()

    def _packed_method(self, layer: Any, prefix: str) -> PackedMethod | ExpertsMethod | None:
        packed = self.checkpoint.layers
        if isinstance(layer, VocabParallelEmbedding):
            name = self._embedding
            if isinstance(layer, ParallelLMHead):
                name = prefix if prefix in packed else name if self._tied else None
            return None if name is None else VocabularyMethod(name, self._tables)
        if isinstance(layer, RoutedExperts):
            names = [f"{prefix}.{part}" for part in ("gate_up_proj", "down_proj")]
            is_packed = all(name in packed for name in names)
            return ExpertsMethod(layer.moe_config, names) if is_packed else None
        if not isinstance(layer, LinearBase):
            return None
        parent, dot, last = prefix.rpartition(".")
        parts = self._quant_config.packed_modules_mapping.get(last, [last])
        names = [self._name_on_disk(parent + dot + part) for part in parts]
        return LinearMethod(names) if any(name in packed for name in names) else None

    def _name_on_disk(self, name: str) -> str:
        """Older checkpoints, such as GPT-2's, lack the first part of each name."""
        shorter = name.partition(".")[2]
        return shorter if shorter in self.checkpoint.layers else name


class PackedLoader(DefaultModelLoader):
    """The default loader, to which it leaves every other model."""

    _binding: _Binding | None = None

    def load_model(self, vllm_config: Any, model_config: Any, *args: Any, **options: Any) -> Any:
        if model_config.quantization != QUANT_METHOD:
            return super().load_model(vllm_config, model_config, *args, **options)
        (architecture, *_) = model_config.hf_config.architectures
        check_options(vllm_config, architecture)
        folder = self._prepare_weights(model_config.model, None, model_config.revision, False, None)
        quant_config = vllm_config.quant_config
        checkpoint = open_checkpoint(folder[0])
        self._binding = binding = _Binding(checkpoint, quant_config, model_config.hf_text_config)
        quant_config.method_for = binding.method_for
        try:
            model = super().load_model(vllm_config, model_config, *args, **options)
        finally:
            quant_config.method_for = self._binding = None
        left = checkpoint.layers.keys() - binding.taken
        if left and vllm_config.parallel_config.pipeline_parallel_size == 1:
            raise ValueError(f"vLLM's {architecture} has no place for {some_of(sorted(left))}")
        compile_kernels(
            model, model_config.dtype, vllm_config.scheduler_config.max_num_batched_tokens
        )
        return model

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        if self._binding is None and model_config.quantization == QUANT_METHOD:
            raise ValueError("the weights of a bitlinear model cannot be reloaded: restart vLLM")
        super().load_weights(model, model_config)
        if self._binding is not None:
            for layer in [*model.modules()]:
                method = getattr(layer, "quant_method", None)
                if isinstance(method, PackedMethod | ExpertsMethod):
                    method.load(layer, self._binding.checkpoint)

    def get_all_weights(self, model_config: Any, model: nn.Module) -> Any:
        if self._binding is None:
            return super().get_all_weights(model_config, model)
        return self._binding.floats()


@VocabParallelEmbedding.register_oot
class PackableEmbedding(VocabParallelEmbedding):
    """Some of vLLM's models build their embedding without the quantization config."""

    def __init__(self, *args: Any, **options: Any) -> None:
        quant_config = getattr(get_current_vllm_config_or_none(), "quant_config", None)
        if getattr(quant_config, "method_for", None):
            options["quant_config"] = quant_config
        super().__init__(*args, **options)


for _format in ("auto", "safetensors"):
    register_model_loader(_format)(PackedLoader)
