"""An architecture's metadata keys, with a record of which were read."""

from typing import Any

import numpy as np

from bitlinear.checkpoints.storage.gguf_file import GgufFile

# These describe the model or its use, and change nothing that it computes.
_DESCRIPTIVE = (
    "classifier.output_labels",
    "pooling_type",
    "rope.scaling.finetuned",
    "tensor_data_layout",
)
# For any other key, zero or false means that the feature is off.
_NEUTRAL: dict[str, tuple[float, ...]] = {
    "attention.causal": (True,),
    "embedding_scale": (0, 1),
    "expert_weights_scale": (0, 1),
    "logit_scale": (0, 1),
    "residual_scale": (0, 1),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
}


class Settings:
    """Keys are given without the architecture's prefix."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self.file, self._prefix = file, f"{architecture}."
        self._read = set(_DESCRIPTIVE)

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self.file.metadata

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        self._read.add(key)
        return self.file.get(self._prefix + key, kind, default)

    def count(self, key: str, default: int | None = None) -> int:
        value = self._uniform(key, default)
        if type(value) is not int or not 0 < value < 2**31:
            raise self.error(key, f"must be a positive count, got {value!r:.60}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._uniform(key, default)
        if type(value) not in (int, float) or not 0 < value < np.finfo(np.float32).max:
            raise self.error(key, f"must be a positive number, got {value!r:.60}")
        # The shortest decimal for the stored float32: 1e-05, not 9.999999747e-06.
        return float(str(np.float32(value)))

    def flags(self, key: str, blocks: int) -> list[bool]:
        values = self.get(key, list, [])
        if len(values) < blocks or any(value not in (False, True) for value in values):
            raise self.error(key, f"must hold a flag for each of {blocks} blocks")
        return [bool(value) for value in values[:blocks]]

    def error(self, key: str, complaint: str) -> ValueError:
        return ValueError(f"{self.file.path}: {self._prefix}{key} {complaint}")

    def unread(self) -> list[str]:
        """The keys that nothing has asked for, and that may change what the model computes."""
        keys = [name.removeprefix(self._prefix) for name in self.file.metadata]
        return [
            self._prefix + key
            for key in keys
            if key in self
            and key not in self._read
            and self._uniform(key, None) not in _NEUTRAL.get(key, (0, "", []))
        ]

    def _uniform(self, key: str, default: Any) -> Any:
        """A value may be given once, or for each block."""
        self._read.add(key)
        value = self.file.metadata.get(self._prefix + key, default)
        is_repeated = isinstance(value, list) and value and value.count(value[0]) == len(value)
        return value[0] if is_repeated else value
