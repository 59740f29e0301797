"""The file from which a killed distillation goes on."""

import hashlib
import os
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bitlinear.swap.calibrate.batches import Batch, values_of

_MARK = "bitlinear distillation 1"


def fingerprint(model: nn.Module, batches: list[Batch], settings: dict[str, Any]) -> str:
    digest = hashlib.sha256(repr(settings).encode())
    for value in (*model.parameters(), *(value for batch in batches for value in values_of(batch))):
        if isinstance(value, torch.Tensor):
            flat = value.detach().cpu().reshape(-1).contiguous()
            digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()


class StateFile:
    def __init__(self, path: str | os.PathLike[str], fingerprint: str) -> None:
        self.path, self._fingerprint = Path(path).expanduser(), fingerprint
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def read(self) -> dict[str, Any] | None:
        if not self.path.exists():
            return None
        try:
            state = torch.load(self.path, "cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError):
            state = None
        if not isinstance(state, dict) or state.get("mark") != _MARK:
            raise ValueError(f"{self.path} is not the state of a distillation, or is damaged")
        if state["fingerprint"] != self._fingerprint:
            raise ValueError(
                f"{self.path} is the state of a run with another model, other data or other "
                "settings: repeat those to go on with it, or delete it to start afresh"
            )
        return state

    def write(self, state: dict[str, Any]) -> None:
        partial = self.path.with_name(self.path.name + ".partial")
        try:
            with partial.open("wb") as file:
                torch.save(state | {"mark": _MARK, "fingerprint": self._fingerprint}, file)
                os.fsync(file.fileno())
            partial.replace(self.path)
        finally:
            partial.unlink(missing_ok=True)
