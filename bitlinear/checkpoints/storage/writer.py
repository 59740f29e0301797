"""Our format, written one tensor at a time."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from bitlinear.checkpoints.storage import files
from bitlinear.checkpoints.storage.manifest import Manifest, transform_tensors
from bitlinear.checkpoints.storage.ownership import record_of
from bitlinear.int8 import Matrix
from bitlinear.record import LayerRecord

SHARD_BYTES = 4_000_000_000

_COPY_BYTES = 1 << 22
_DTYPE_NAMES = {dtype: name for name, dtype in files.SAFETENSORS_DTYPES.items()}


class _Spooled(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: list[int]
    offset: int
    size: int


class FolderWriter:
    """safetensors' own writer needs a whole shard in memory, and a header can't be written before
    its layers are packed. So tensors wait in a temporary file until their shard is full.
    """

    def __init__(self, folder: Path) -> None:
        self.manifest = Manifest()
        self.nbytes = 0
        self._folder = folder
        self._spool = tempfile.TemporaryFile(suffix=".partial", dir=folder)  # noqa: SIM115
        self._metadata = {"format": "pt"}
        self._waiting: list[_Spooled] = []
        self._shards: list[list[str]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._spool.close()

    def add_tensor(self, name: str, tensor: torch.Tensor) -> None:
        if tensor.dtype not in _DTYPE_NAMES or tensor.layout != torch.strided:
            raise ValueError(f"safetensors cannot hold {name} ({tensor.dtype}, {tensor.layout})")
        if self._waiting and self._spool.tell() + tensor.nbytes > SHARD_BYTES:
            self._write_shard()
        offset = self._spool.tell()
        if tensor.numel():
            values = tensor.detach().resolve_conj().cpu().contiguous()
            self._spool.write(
                values.as_strided([values.numel()], [1]).view(torch.uint8).numpy().data
            )
        self._waiting.append(
            _Spooled(name, tensor.dtype, list(tensor.shape), offset, tensor.nbytes)
        )
        self.nbytes += tensor.nbytes

    def add_layer(self, name: str, packed: Matrix, record: LayerRecord) -> None:
        self.add_tensor(f"{name}.weight", packed.data)
        self.add_tensor(f"{name}.scales", packed.scales)
        self.manifest.layers[name] = replace(
            record, bases=packed.bases, group_size=packed.group_size
        )

    def share_layer(self, name: str, first: str, record: LayerRecord) -> None:
        """`name` has the matrix and the input transform of the layer `first`."""
        written = self.manifest.layers[first]
        self.manifest.layers[name] = replace(
            written, kind=record.kind, activations=record.activations
        )
        parts = ("weight", "scales", *transform_tensors(written))
        self.manifest.shared |= {f"{name}.{part}": f"{first}.{part}" for part in parts}

    def finish(self, config: dict[str, Any], *, plain: bool = False) -> None:
        """Call once the model's other files are in the folder. `plain` writes no manifest."""
        self._metadata |= record_of(self._folder)
        self._write_shard()
        count = len(self._shards)
        weight_map: dict[str, str] = {}
        for number, names in enumerate(self._shards, start=1):
            shard = (
                f"model-{number:05}-of-{count:05}.safetensors" if count > 1 else files.WEIGHTS_NAME
            )
            self._unnamed_shard(number).rename(self._folder / shard)
            weight_map |= dict.fromkeys(names, shard)
        if count > 1:
            index = {"metadata": {"total_size": self.nbytes}, "weight_map": weight_map}
            write_json(self._folder / files.INDEX_NAME, index)
        if not plain:
            config = {**config, "quantization_config": self.manifest.to_json()}
        write_json(self._folder / files.CONFIG_NAME, config)

    def _write_shard(self) -> None:
        # The format allows no padding between tensors: widest elements first keeps each aligned.
        tensors = sorted(self._waiting, key=lambda tensor: -tensor.dtype.itemsize)
        header: dict[str, Any] = {"__metadata__": self._metadata}
        end = 0
        for tensor in tensors:
            header[tensor.name] = {
                "dtype": _DTYPE_NAMES[tensor.dtype],
                "shape": tensor.shape,
                "data_offsets": [end, end + tensor.size],
            }
            end += tensor.size
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._shards.append([tensor.name for tensor in tensors])
        with self._unnamed_shard(len(self._shards)).open("wb") as shard:
            shard.write(files.HEADER_SIZE.pack(len(text)) + text)
            for tensor in tensors:
                self._spool.seek(tensor.offset)
                for left in range(tensor.size, 0, -_COPY_BYTES):
                    shard.write(self._spool.read(min(left, _COPY_BYTES)))
        self._spool.seek(0)
        self._spool.truncate()
        self._waiting = []

    def _unnamed_shard(self, number: int) -> Path:
        return self._folder / f"{number}.partial"


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
