"""Writing a folder so that it is either complete or not there."""

import errno
import os
import re
import secrets
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bitlinear.checkpoints.files import CONFIG_NAME

PARTIAL = ".bitlinear-partial-"

_RETIRED = ".replaced"
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


@contextmanager
def staged(folder: Path, outdated: re.Pattern[str] | None = None) -> Iterator[Path]:
    """A hidden folder to write in, whose files move to `folder` if the block succeeds.

    In a folder that exists they replace its weights, any file of the same name and any whose name
    matches `outdated`. Other files stay.
    """
    folder = folder.resolve()
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, and the output must be a folder")
    # Inside an existing folder, because that may be a mount point and renames can't cross those.
    home = folder if folder.exists() else folder.parent
    home.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(home)
    staging = home / f"{PARTIAL}{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(4)}"
    staging.mkdir()
    try:
        yield staging
        for path in staging.rglob("*"):
            _flush(path)
        if folder.exists():
            _replace_files(staging, folder, outdated)
        else:
            staging.rename(folder)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            message = f"{error.strerror} while writing {folder}; nothing was changed"
            raise OSError(error.errno, message) from error
        raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def weight_files(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if _WEIGHTS.fullmatch(path.name)]


def _remove_abandoned(home: Path) -> None:
    """Clear up after killed processes of this machine."""
    if os.name != "posix":
        return
    tag = re.compile(rf"{re.escape(PARTIAL + socket.gethostname())}-(\d{{1,9}})-\w+")
    for path in home.glob(f"{PARTIAL}*"):
        # One that was killed halfway through replacing a model holds the only copy of some files.
        if (found := tag.fullmatch(path.name)) and not (path / _RETIRED).exists():
            try:
                os.kill(int(found[1]), 0)  # only asks whether the process exists
            except ProcessLookupError:
                shutil.rmtree(path, ignore_errors=True)
            except PermissionError:
                continue


def _replace_files(staging: Path, folder: Path, outdated: re.Pattern[str] | None) -> None:
    new = [path.relative_to(staging) for path in staging.rglob("*") if path.is_file()]
    old = {path.relative_to(folder) for path in weight_files(folder)}
    old |= {name for name in new if (folder / name).is_file()}
    if outdated is not None:
        old |= {
            Path(p.name) for p in folder.iterdir() if p.is_file() and outdated.fullmatch(p.name)
        }
    # The config leaves first and arrives last, so a mixture of old and new files never loads.
    retired = staging / _RETIRED
    moves = [(folder / name, retired / name) for name in sorted(old, key=_is_config, reverse=True)]
    moves += [(staging / name, folder / name) for name in sorted(new, key=_is_config)]
    for _, target in moves:
        target.parent.mkdir(parents=True, exist_ok=True)
    done = []
    try:
        for source, target in moves:
            done.append((source, target))
            source.rename(target)
    except BaseException:
        for source, target in reversed(done):
            if not source.exists():
                with suppress(OSError):
                    target.rename(source)
        raise


def _is_config(name: Path) -> bool:
    return name == Path(CONFIG_NAME)


def _flush(path: Path) -> None:
    """A full disk may only show now, and a power cut must not leave named but empty files."""
    if path.is_file():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
