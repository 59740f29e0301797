"""Names on disk and names of modules, which differ for many transformers models.

Module names change between releases of transformers, while it keeps reading the names that a model
was first published under. So those are the names that we store.
"""

import copy
from collections.abc import Callable, Container, Mapping
from functools import partial
from typing import Any, cast

import torch
from torch import nn

from bitlinear.checkpoints.storage.manifest import TRANSFORM
from bitlinear.checkpoints.storage.stored import StoredTensor
from bitlinear.swap.roles import is_transformers_model


def split_key(key: str, layers: Container[str]) -> tuple[str | None, str]:
    """The packed layer that a tensor belongs to, if any, and the tensor's name inside it."""
    owner, _, name = key.rpartition(".")
    if owner in layers:
        return owner, name
    layer, found, rest = key.rpartition(f".{TRANSFORM}")
    return (layer, TRANSFORM + rest) if found and layer in layers else (None, key)


class Naming:
    """Translates for one model. For one that is not from transformers, both names are the same."""

    def __init__(self, model: nn.Module) -> None:
        self._model: Any = model
        self._is_plain = not is_transformers_model(model)
        if self._is_plain:
            return
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming

        rules = get_model_conversion_mapping(cast(Any, model))
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        state = model.state_dict()
        self._keys = dict.fromkeys(state, True)
        # Once packed, the 3-D parameter of some experts is a module.
        self._keys |= {f"{key}.weight": True for key in state if key.endswith("_proj")}
        self._keys |= {key.removesuffix("weight") + "scales": True for key in self._keys}

    def module_key(self, key: str) -> str | None:
        """None if the tensor is split, merged or rearranged on its way into the model."""
        renamed, pattern = self._rename(key)
        return renamed if pattern is None else None

    def module_name(self, layer: str) -> str | None:
        key = self.module_key(f"{layer}.weight")
        return None if key is None else key.removesuffix(".weight")

    def disk_key(self, key: str) -> str:
        """The published name of a tensor, if only renaming lies between the two."""
        if self._is_plain:
            return key
        from transformers.core_model_loading import PrefixChange

        published = key
        for rule in reversed(self._renamings):
            # The rules for old LayerNorm names and optional prefixes only apply when reading.
            if not isinstance(rule, PrefixChange) and "LayerNorm." not in rule.source_patterns[0]:
                published = rule.reverse_transform().rename_source_key(published)[0]
        return published if self.module_key(published) == key else key

    def disk_name(self, layer: str, preferred: str | None = None) -> str | None:
        """A name under which a packed layer's tensors reach it unaltered, if there is one."""
        published = self.disk_key(f"{layer}.weight").removesuffix(".weight")
        for name in filter(None, (preferred, published, layer)):
            parts = ("weight", "scales")
            if all(self.module_key(f"{name}.{part}") == f"{layer}.{part}" for part in parts):
                return name
        return None

    def translate(
        self, tensors: Mapping[str, StoredTensor]
    ) -> tuple[dict[str, StoredTensor], dict[str, list[str]]]:
        """Float tensors by module key, and for each the keys on disk that it is made from."""
        if self._is_plain:
            return dict(tensors), {key: [key] for key in tensors}
        from transformers.core_model_loading import dot_natural_key

        translated: dict[str, StoredTensor] = {}
        origins: dict[str, list[str]] = {}
        groups: dict[str, dict[str, str]] = {}
        for key in sorted(tensors, key=dot_natural_key):
            renamed, pattern = self._rename(key)
            if pattern is not None and renamed in self._keys:
                groups.setdefault(renamed, {})[key] = pattern
                continue
            renamed = renamed if renamed in self._keys else key
            if renamed in translated:
                raise ValueError(f"{origins[renamed][0]} and {key} are both the model's {renamed}")
            translated[renamed], origins[renamed] = tensors[key], [key]
        for target, patterns in groups.items():
            convert = partial(self._convert, target, patterns, tensors)
            for key, result in convert(_shape_only).items():
                read = partial(_read_converted, convert, key)
                translated[key] = StoredTensor(
                    tuple(result.shape), result.dtype, result.nbytes, read
                )
                origins[key] = list(patterns)
        return translated, origins

    def restore(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Float tensors of the model in their published form: the inverse of `translate`."""
        if self._is_plain:
            return tensors
        from transformers.core_model_loading import revert_weight_conversion

        # Without a record of how it was loaded, transformers uses the model's standard rules.
        model = copy.copy(self._model)
        model._weight_conversions = None
        return revert_weight_conversion(model, tensors)

    def _rename(self, key: str) -> tuple[str, str | None]:
        if self._is_plain:
            return key, None
        from transformers.core_model_loading import rename_source_key

        prefix = self._model.base_model_prefix
        found = rename_source_key(key, self._renamings, self._converters, prefix, self._keys)
        return (key, None) if found[0] not in self._keys and key in self._keys else found

    def _convert(
        self,
        target: str,
        patterns: dict[str, str],
        tensors: Mapping[str, StoredTensor],
        read: Callable[[StoredTensor], torch.Tensor],
    ) -> dict[str, torch.Tensor]:
        first = next(iter(patterns.values()))
        rule = copy.deepcopy([r for r in self._converters if first in r.source_patterns][-1])
        for key, pattern in patterns.items():
            rule.add_tensor(target, key, pattern, partial(read, tensors[key]))  # type: ignore[arg-type]
        try:
            results = rule.convert(target, model=self._model, config=self._model.config)
        except (RuntimeError, KeyError, IndexError) as error:
            raise ValueError(
                f"the tensors that make up {target} do not fit together: {error}"
            ) from error
        return {
            key: value[0] if isinstance(value, list) else value for key, value in results.items()
        }


def _shape_only(stored: StoredTensor) -> torch.Tensor:
    return torch.empty(stored.shape, dtype=stored.dtype, device="meta")


def _read_converted(convert: Callable[..., dict[str, torch.Tensor]], key: str) -> torch.Tensor:
    return convert(lambda stored: stored.read())[key].clone(memory_format=torch.contiguous_format)
