"""Packed layers in sentence-transformers' own modules, such as `Dense`.

Its `Transformer` module needs nothing here, since transformers saves and loads that. The others
have a config.json of their own, so the record of their layers goes in the weights' metadata.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file

from bitlinear.checkpoints.binding.filling import fill
from bitlinear.checkpoints.binding.matching import match
from bitlinear.checkpoints.binding.stored_state import apart, packed_layers
from bitlinear.checkpoints.readers import native
from bitlinear.checkpoints.saving import checked_state
from bitlinear.checkpoints.storage.files import WEIGHTS_NAME
from bitlinear.checkpoints.storage.manifest import Manifest
from bitlinear.import_hooks import when_imported, wrap_method

_MODULE = "sentence_transformers.base.modules.module"
_RECORD = "quantization_config"


def register_with_sentence_transformers() -> None:
    when_imported(_MODULE, _register)


def _register() -> None:
    base = getattr(sys.modules[_MODULE], "Module", object)
    for method in (save_torch_weights, load_torch_weights):
        # Without them the library refuses the codes itself.
        if hasattr(base, method.__name__):
            wrap_method(base, method)


def save_torch_weights(
    module: Any, original: Callable[..., None], output_path: str, *args: Any, **kwargs: Any
) -> None:
    if not packed_layers(module):
        return original(module, output_path, *args, **kwargs)
    tensors, manifest = checked_state(module)
    tensors = {key: tensor.contiguous() for key, tensor in apart(tensors).items()}
    metadata = {"format": "pt", _RECORD: json.dumps(manifest.to_json())}
    return save_file(tensors, Path(output_path, WEIGHTS_NAME), metadata)


def load_torch_weights(
    cls: Any, original: Callable[..., Any], model_name_or_path: str, *args: Any, **kwargs: Any
) -> Any:
    place = {name: value for name, value in kwargs.items() if name != "model"}
    model = kwargs.get("model")
    if model is not None and (
        path := cls.load_file_path(model_name_or_path, WEIGHTS_NAME, *args, **place)
    ):
        with safe_open(path, framework="pt") as file:
            record = (file.metadata() or {}).get(_RECORD)
        if record is not None:
            manifest, stored = (
                Manifest.from_json(json.loads(record)),
                native.open_files([Path(path)]),
            )
            fill(model, match(model, native.read({}, manifest, stored)), None, None)
            return model
    return original(cls, model_name_or_path, *args, **kwargs)
