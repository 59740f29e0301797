"""Files of machine code: written whole or not at all, and used only if their checksum holds."""

import hashlib
import secrets
import time
from contextlib import suppress
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_ABANDONED_AFTER_SECONDS = 3600


def read_intact(path: Path) -> bytes | None:
    """None if the file is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    content, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
    return content if hashlib.sha256(content).digest() == checksum else None


def write_with_checksum(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(path.parent)
    partial = path.with_name(f"{secrets.token_hex(8)}.partial")
    try:
        partial.write_bytes(content + hashlib.sha256(content).digest())
        partial.replace(path)
    except PermissionError:
        # Windows replaces no file that another process reads, which is then as good as ours.
        if read_intact(path) is None:
            raise
    finally:
        partial.unlink(missing_ok=True)


def _remove_abandoned(folder: Path) -> None:
    """What killed writers left behind."""
    for partial in folder.glob("*.partial"):
        with suppress(OSError):  # another process may be quicker
            if partial.stat().st_mtime < time.time() - _ABANDONED_AFTER_SECONDS:
                partial.unlink()
