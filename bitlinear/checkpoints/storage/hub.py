"""Checkpoints on the Hugging Face hub."""

import glob
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from bitlinear.checkpoints.storage import files, gguf_file
from bitlinear.checkpoints.storage.extras import require
from bitlinear.checkpoints.storage.folders import choose_weights, is_companion

_BLOCK_BYTES = 1 << 20


class HubId(NamedTuple):
    repo: str
    file: str
    revision: str | None


def download(address: HubId) -> Path:
    """One set of weights and the files that go with it, in the hub client's cache."""
    repo, file, revision = address
    with _client(repo) as hub:

        def fetch(names: Iterable[str]) -> Path:
            patterns = [glob.escape(name) for name in names]
            return Path(hub.snapshot_download(repo, revision=revision, allow_patterns=patterns))

        if file:
            return Path(hub.hf_hub_download(repo, file, revision=revision))
        try:
            names = hub.list_repo_files(repo, revision=revision)
        except Exception:
            # Offline, an earlier download will do.
            if (earlier := cached(address)) is None:
                raise
            return earlier
        weights = choose_weights(names, repo)
        folder = fetch([files.CONFIG_NAME, weights, *filter(is_companion, names)])
        if weights.endswith(".json"):
            fetch(set(files.read_weight_map(folder / weights).values()))
        return folder


def download_headers(address: HubId, folder: Path) -> Path:
    """A copy in `folder` whose weight files have their true length, but a hole after the header."""
    repo, file, revision = address
    with _client(repo) as hub:
        remote = hub.HfFileSystem()

        def fetch(name: str) -> Path:
            path = folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            options = {"revision": revision, "block_size": _BLOCK_BYTES}
            with remote.open(f"{repo}/{name}", **options) as source, path.open("wb") as copy:
                length = _header_length(name, source)
                source.seek(0)
                copy.write(source.read(min(length, files.MAX_HEADER_BYTES)))
                copy.truncate(source.size)
            return path

        if file:
            return fetch(file)
        names = hub.list_repo_files(repo, revision=revision)
        if files.CONFIG_NAME in names:
            fetch(files.CONFIG_NAME)
        weights = fetch(choose_weights(names, repo))
        if weights.suffix == ".json":
            for shard in set(files.read_weight_map(weights).values()):
                fetch(shard)
        return folder


def cached(address: HubId) -> Path | None:
    repo, file, revision = address
    with _client(repo) as hub:
        found = hub.try_to_load_from_cache(repo, file or files.CONFIG_NAME, revision=revision)
    if not isinstance(found, str):
        return None
    return Path(found) if file else Path(found).parent


def _header_length(name: str, file: Any) -> int:
    if name.endswith(".gguf"):
        return gguf_file.read_header(file, file.size).length
    if name.endswith(".safetensors"):
        return files.HEADER_SIZE.size + int.from_bytes(file.read(files.HEADER_SIZE.size), "little")
    return int(file.size)


@contextmanager
def _client(repo: str) -> Iterator[Any]:
    hub = require("huggingface_hub", f"{repo} is not a local path, and looking for it on the hub")
    try:
        yield hub
    except Exception as error:
        if type(error) in (ValueError, FileNotFoundError):
            raise
        # The client's errors are of many classes, and which ones depends on its release.
        reason = " ".join(str(error).split()) or type(error).__name__
        raise OSError(
            f"{repo} is not a local path, and fetching it from the hub failed: {reason}"
        ) from error
