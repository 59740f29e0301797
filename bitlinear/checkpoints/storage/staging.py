"""Writing a folder so that it is either complete or not there."""

import errno
import os
import re
import secrets
import shutil
import socket
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import psutil

from bitlinear.checkpoints.storage import ownership
from bitlinear.checkpoints.storage.files import CONFIG_NAME, file_version
from bitlinear.text import some_of

PARTIAL = ".bitlinear-partial-"

# Where the files to replace go, and that folder's name once they have all arrived.
_RETIRING, _RETIRED = ".retiring", ".retired"
# Replacing a model takes a few renames, so whoever takes longer than this is stuck.
_PATIENCE_SECONDS = 20

_Result = TypeVar("_Result")
_own_names: set[str] = set()


@contextmanager
def staged(folder: Path, keep_auxiliary: bool = False) -> Iterator[Path]:
    """A hidden folder to write in, whose files move to `folder` if the block succeeds.

    They replace the model there, with its tokenizer and the like unless `keep_auxiliary`. The
    user's own files stay.
    """
    folder = folder.resolve()
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, and the output must be a folder")
    # Inside an existing folder, because that may be a mount point and renames can't cross those.
    home = folder if folder.exists() else folder.parent
    home.mkdir(parents=True, exist_ok=True)
    recover(home)
    if home == folder:
        read_whole(folder, lambda: ownership.check_config_is_replaceable(folder))
    for abandoned in _staging_folders(home, alive=False):
        shutil.rmtree(abandoned, ignore_errors=True)
    staging = _new_staging_path(home)
    staging.mkdir()
    try:
        yield staging
        for path in staging.rglob("*"):
            _flush(path)
        if home == folder and ownership.weight_files(folder):
            ownership.check_is_sound(staging, folder)
        if home != folder:
            if _renamed(staging, folder):
                return
            staging = staging.rename(folder / staging.name)
        _replace_files(staging, folder, keep_auxiliary)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            message = f"{error.strerror} while writing {folder}; nothing was changed"
            raise OSError(error.errno, message) from error
        raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def read_whole(path: Path, read: Callable[[], _Result]) -> _Result:
    """Call `read`, again if need be, so that all the files it opens in `path` are one model's."""
    config = (path if path.is_dir() else path.parent) / CONFIG_NAME
    for _ in _attempts(path):
        before = file_version(config)
        if before is None and _is_being_replaced(config.parent):
            continue

        def is_undisturbed(before: object = before) -> bool:
            is_quiet = before is not None or not _is_being_replaced(config.parent)
            return is_quiet and file_version(config) == before

        try:
            result = read()
        except (OSError, ValueError):
            if is_undisturbed():
                raise
        else:
            if is_undisturbed():
                break
    return result


def recover(folder: Path) -> None:
    """If a process was killed while it replaced the model in `folder`, make that whole again."""
    if (folder / CONFIG_NAME).exists():  # it is whole, and may have been written anew since
        return
    for abandoned in filter(_is_replacing, _staging_folders(folder, alive=False)):
        try:
            staging = abandoned.rename(_new_staging_path(folder))
        except FileNotFoundError:  # another process came first
            continue
        is_new = (staging / _RETIRED).is_dir()
        source = staging if is_new else staging / _RETIRING
        for name in sorted(_files_in(source), key=_is_config):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).replace(folder / name)
        shutil.rmtree(staging, ignore_errors=True)
        kept = "the new" if is_new else "the earlier"
        warnings.warn(
            f"a process was killed while writing {folder}, which now holds {kept} model, whole",
            stacklevel=2,
        )


def _new_staging_path(home: Path) -> Path:
    name = f"{PARTIAL}{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(4)}"
    _own_names.add(name)
    return home / name


def _staging_folders(home: Path, alive: bool) -> Iterator[Path]:
    """Those of this machine's living processes, or of its dead ones."""
    tag = re.compile(rf"{re.escape(PARTIAL + socket.gethostname())}-(\d{{1,9}})-\w+")
    for path in list(home.glob(f"{PARTIAL}*")):
        found = tag.fullmatch(path.name)
        if found and not path.is_symlink() and _is_alive(int(found[1]), path) == alive:
            yield path


def _is_alive(pid: int, staging: Path) -> bool:
    # In a restarted container we have the id of the process that was killed.
    return staging.name in _own_names if pid == os.getpid() else psutil.pid_exists(pid)


def _is_replacing(staging: Path) -> bool:
    return any((staging / name).is_dir() for name in (_RETIRING, _RETIRED))


def _is_being_replaced(folder: Path, by_other_than: Path | None = None) -> bool:
    return any(
        path != by_other_than and _is_replacing(path)
        for path in _staging_folders(folder, alive=True)
    )


def _attempts(folder: Path) -> Iterator[None]:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        yield
        # Not the `random` module, which the user's processes may all have seeded alike.
        time.sleep(secrets.randbelow(20) / 1000)
    raise TimeoutError(f"another process keeps replacing the model in {folder}")


def _renamed(staging: Path, folder: Path) -> bool:
    """False if another writer has made `folder` in the meantime."""
    try:
        staging.rename(folder)
    except OSError:
        if not folder.is_dir():
            raise
        return False
    return True


def _files_in(folder: Path) -> list[Path]:
    """Relative to `folder`, without the files that were replaced."""
    paths = [] if folder.is_symlink() else folder.rglob("*")
    names = [path.relative_to(folder) for path in paths if path.is_symlink() or path.is_file()]
    return [name for name in names if name.parts[0] != _RETIRED]


def _replace_files(staging: Path, folder: Path, keep_auxiliary: bool) -> None:
    # That subfolder is also the lock: of two writers, at least one sees the other's.
    retiring = staging / _RETIRING
    for _ in _attempts(folder):
        retiring.mkdir()
        if not _is_being_replaced(folder, by_other_than=staging):
            break
        retiring.rmdir()
    outdated = ownership.outdated_files(folder, staging, keep_auxiliary)
    if clashing := ownership.clashing_files(folder, staging, outdated):
        names = [path.relative_to(staging).as_posix() for path in clashing]
        warnings.warn(f"kept your own {some_of(names)} in {folder}, not the model's", stacklevel=2)
        for path in clashing:
            path.unlink()
    new = _files_in(staging)
    old = {path.relative_to(folder) for path in outdated}
    old |= {name for name in new if (folder / name).is_file()}
    # The config leaves first and arrives last, so a mixture of old and new files never loads.
    moves = [(folder / name, retiring / name) for name in sorted(old, key=_is_config, reverse=True)]
    moves.append((retiring, staging / _RETIRED))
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
    for subfolder in {name.parent for name in old} - {Path()}:
        with suppress(OSError):  # if it is not empty
            (folder / subfolder).rmdir()


def _is_config(name: Path) -> bool:
    return name == Path(CONFIG_NAME)


def _flush(path: Path) -> None:
    """A full disk may only show now, and a power cut must not leave named but empty files."""
    if path.is_file():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
