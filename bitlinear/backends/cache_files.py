"""Files of machine code: written whole or not at all, and used only if their checksum holds."""

import hashlib
import secrets
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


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
    partial = path.with_name(f"{secrets.token_hex(8)}.partial")
    try:
        partial.write_bytes(content + hashlib.sha256(content).digest())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
