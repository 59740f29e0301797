"""What is measured: layer shapes, given or taken from a model, and weight formats."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from bitlinear.backends.base import Activations
from bitlinear.checkpoints.readers import read_headers
from bitlinear.checkpoints.storage.extras import require
from bitlinear.packing import GroupSize, check_bases, check_group_size
from bitlinear.swap.selection import select_layers


class Shape(NamedTuple):
    out_features: int
    in_features: int

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text)
        if not match:
            raise ValueError(f"a shape is OUTxIN, such as 4096x11008, got {text!r}")
        return cls(int(match[1]), int(match[2]))

    @property
    def weights(self) -> int:
        return self.out_features * self.in_features

    def __str__(self) -> str:
        return f"{self.out_features}x{self.in_features}"


class LayerFormat(NamedTuple):
    bases: int
    group_size: GroupSize
    activations: Activations

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"b(\d+)(?:g(\d+))?(-int8)?", text)
        if not match:
            raise ValueError(
                f"a format is bBASES[gGROUP][-int8], such as b1-int8 or b3g64, got {text!r}"
            )
        bases = int(match[1])
        group_size: GroupSize = int(match[2]) if match[2] else "row"
        check_bases(bases)
        check_group_size(group_size)
        return cls(bases, group_size, "int8" if match[3] else "float")

    def __str__(self) -> str:
        group = "" if self.group_size == "row" else f"g{self.group_size}"
        return f"b{self.bases}{group}{'-int8' if self.activations == 'int8' else ''}"


def presets() -> dict[str, Path]:
    """Each preset's folder, which holds a transformers config.json and no weights."""
    package = Path(__file__).parents[1]
    installed = package / "presets"
    root = installed if installed.is_dir() else package.parent / "models" / "presets"
    return {config.parent.name: config.parent for config in sorted(root.glob("*/config.json"))}


def model_shapes(source: str) -> Counter[Shape]:
    """How many ternary layers of each shape a model has, or would have once converted."""
    if source in presets():
        config = json.loads((presets()[source] / "config.json").read_text())
        if config["model_type"] in ("llama", "bitnet"):
            return _decoder_shapes(config)
        source = str(presets()[source])
    path = Path(source)
    if not path.exists() and not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        raise ValueError(
            f"{source!r} is not a path, a hub id or one of the presets: {', '.join(presets())}"
        )
    files = path.iterdir() if path.is_dir() else [path] * path.exists()
    has_weights = any(file.suffix in (".safetensors", ".gguf") for file in files)
    if has_weights and (layers := read_headers(path).layers):
        return Counter(Shape(*layer.record.shape) for layer in layers.values())
    return Counter(Shape(*layer.shape) for layer in select_layers(_skeleton(source)).layers)


def _decoder_shapes(config: dict[str, Any]) -> Counter[Shape]:
    """The linears of a Llama-like decoder, so that such presets work without transformers."""
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    block = [(hidden, hidden), (keys, hidden), (inner, hidden)] * 2 + [(hidden, inner)]
    return Counter(Shape(*shape) for shape in block * config["num_hidden_layers"])


def _skeleton(source: str) -> torch.nn.Module:
    transformers = require("transformers", "listing a float model's layers")
    config = transformers.AutoConfig.from_pretrained(source)
    with torch.device("meta"):
        return transformers.AutoModel.from_config(config)
