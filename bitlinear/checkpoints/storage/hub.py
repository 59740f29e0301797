"""Checkpoints on the Hugging Face hub."""

import glob
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from bitlinear.checkpoints.storage import files, gguf_file
from bitlinear.checkpoints.storage.extras import require
from bitlinear.checkpoints.storage.folders import choose_weights, is_companion
from bitlinear.checkpoints.storage.manifest import about

# Files that say how to read the weights beside them.
PACKING_NAME, MLX_ROTATION_NAME = "hadamard_packing.json", "hadamard.json"
_SETTINGS = (files.CONFIG_NAME, PACKING_NAME, MLX_ROTATION_NAME)
_BLOCK_BYTES = 1 << 20


class HubId(NamedTuple):
    repo: str
    subfolder: str  # empty for the top of the repository
    file: str  # empty if the weights are not named
    revision: str | None

    def path_of(self, name: str) -> str:
        return str(PurePosixPath(self.subfolder, name))

    def __str__(self) -> str:
        return "/".join(filter(None, (self.repo, self.subfolder, self.file)))


def download(address: HubId) -> Path:
    """One set of weights and the files that go with it, in the hub client's cache."""
    with _client(address) as hub:
        if address.file.endswith(".gguf"):
            name = address.path_of(address.file)
            return Path(hub.hf_hub_download(address.repo, name, revision=address.revision))
        names = _names_or_earlier(hub, address)
        if isinstance(names, Path):
            return names
        weights = address.file or choose_weights(names, address)
        folder = _fetch(hub, address, [weights, *_SETTINGS, *filter(is_companion, names)])
        if weights.endswith(".json"):
            _fetch(hub, address, set(files.read_weight_map(folder / weights).values()))
        return folder / address.file


def download_tokenizer(address: HubId) -> Path | gguf_file.GgufFile:
    """What holds the tokenizer: a path in the client's cache, or the metadata of a GGUF file."""
    with _client(address) as hub:
        if not address.file.endswith(".gguf"):
            names = _names_or_earlier(hub, address)
            if isinstance(names, Path):
                return names
            if address.file or not is_gguf_folder(names):
                wanted = [n for n in names if is_companion(n) and not n.endswith(".safetensors")]
                return _fetch(hub, address, [files.CONFIG_NAME, *wanted])
            address = address._replace(file=choose_weights(names, address))
        if (earlier := cached(address)) is not None:
            return earlier
        with _open_remote(hub, address, address.file) as remote, about(address):
            metadata = gguf_file.read_header(remote, remote.size).metadata
        return gguf_file.GgufFile(Path(str(address)), metadata, {}, 1)


def is_gguf_folder(names: Iterable[str]) -> bool:
    suffixes = {PurePosixPath(name).suffix for name in names if "/" not in name}
    return ".gguf" in suffixes and ".safetensors" not in suffixes


def download_headers(address: HubId, folder: Path) -> Path:
    """A copy in `folder` whose weight files have their true length, but a hole after the header."""
    with _client(address) as hub:

        def fetch(name: str) -> Path:
            path = folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            with _open_remote(hub, address, name) as source, path.open("wb") as copy:
                length = _header_length(name, source)
                source.seek(0)
                copy.write(source.read(min(length, files.MAX_HEADER_BYTES)))
                copy.truncate(source.size)
            return path

        if address.file.endswith(".gguf"):
            return fetch(address.file)
        names = _names(hub, address)
        for name in filter(names.__contains__, _SETTINGS):
            fetch(name)
        weights = fetch(address.file or choose_weights(names, address))
        if weights.suffix == ".json":
            for shard in set(files.read_weight_map(weights).values()):
                fetch(shard)
        return folder / address.file


def cached(address: HubId) -> Path | None:
    """The file or folder as an earlier download left it."""
    with _client(address) as hub:
        try:
            # The pattern matches nothing, so a snapshot that lacks some files will do.
            snapshot = hub.snapshot_download(
                address.repo, revision=address.revision, local_files_only=True, allow_patterns=[""]
            )
        except FileNotFoundError:
            return None
    path = Path(snapshot, address.subfolder, address.file)
    return path if path.exists() else None


def _names(hub: Any, address: HubId) -> list[str]:
    """The files in the address's folder, by their paths from there."""
    prefix = f"{address.subfolder}/" if address.subfolder else ""
    listed = hub.list_repo_files(address.repo, revision=address.revision)
    names = [name.removeprefix(prefix) for name in listed if name.startswith(prefix)]
    if not names or (address.file and address.file not in names):
        raise FileNotFoundError(f"{address} is not a local path, nor is it in {address.repo}")
    return names


def _names_or_earlier(hub: Any, address: HubId) -> list[str] | Path:
    try:
        return _names(hub, address)
    except Exception:
        # Offline, an earlier download will do.
        if (earlier := cached(address)) is None:
            raise
        return earlier


def _fetch(hub: Any, address: HubId, names: Iterable[str]) -> Path:
    patterns = [glob.escape(address.path_of(name)) for name in names]
    top = hub.snapshot_download(address.repo, revision=address.revision, allow_patterns=patterns)
    return Path(top, address.subfolder)


def _open_remote(hub: Any, address: HubId, name: str) -> Any:
    path = f"{address.repo}/{address.path_of(name)}"
    return hub.HfFileSystem().open(path, revision=address.revision, block_size=_BLOCK_BYTES)


def _header_length(name: str, file: Any) -> int:
    if name.endswith(".gguf"):
        return gguf_file.read_header(file, file.size).length
    if name.endswith(".safetensors"):
        return files.HEADER_SIZE.size + int.from_bytes(file.read(files.HEADER_SIZE.size), "little")
    return int(file.size)


@contextmanager
def _client(address: HubId) -> Iterator[Any]:
    hub = require(
        "huggingface_hub", f"{address} is not a local path, and looking for it on the hub"
    )
    try:
        yield hub
    except Exception as error:
        if type(error) in (ValueError, FileNotFoundError):
            raise
        # The client's errors are of many classes, and which ones depends on its release.
        reason = " ".join(str(error).split()) or type(error).__name__
        raise FileNotFoundError(
            f"{address} is not a local path, and fetching it from the hub failed: {reason}"
        ) from error
