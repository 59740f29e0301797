"""Writing a folder so that it is either complete or not there."""

import errno
import os
import re
import secrets
import shutil
import socket
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bitlinear.checkpoints.storage.files import CONFIG_NAME

PARTIAL = ".bitlinear-partial-"

# Where the files to replace go, and that folder's name once they have all arrived.
_RETIRING, _RETIRED = ".retiring", ".retired"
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
    recover(home)
    for abandoned in _abandoned(home):
        shutil.rmtree(abandoned, ignore_errors=True)
    staging = _new_staging_path(home)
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


def recover(folder: Path) -> None:
    """If a process was killed while it replaced the model in `folder`, make that whole again."""
    if (folder / CONFIG_NAME).exists():  # it is whole, and may have been written anew since
        return
    for abandoned in _abandoned(folder):
        if not any((abandoned / name).is_dir() for name in (_RETIRING, _RETIRED)):
            continue
        try:
            staging = abandoned.rename(_new_staging_path(folder))
        except FileNotFoundError:  # another process came first
            continue
        is_new = (staging / _RETIRED).is_dir()
        source = staging if is_new else staging / _RETIRING
        for name in sorted(_files_in(source), key=_is_config):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).rename(folder / name)
        shutil.rmtree(staging, ignore_errors=True)
        kept = "the new" if is_new else "the earlier"
        warnings.warn(
            f"a process was killed while writing {folder}, which now holds {kept} model, whole",
            stacklevel=2,
        )


def _new_staging_path(home: Path) -> Path:
    return home / f"{PARTIAL}{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(4)}"


def _abandoned(home: Path) -> Iterator[Path]:
    """The staging folders of this machine's dead processes."""
    if os.name != "posix":
        return
    tag = re.compile(rf"{re.escape(PARTIAL + socket.gethostname())}-(\d{{1,9}})-\w+")
    for path in list(home.glob(f"{PARTIAL}*")):
        if (found := tag.fullmatch(path.name)) and not path.is_symlink():
            try:
                os.kill(int(found[1]), 0)  # only asks whether the process exists
            except ProcessLookupError:
                yield path
            except PermissionError:
                continue


def _files_in(folder: Path) -> list[Path]:
    """Relative to `folder`, without the files that were replaced."""
    paths = [] if folder.is_symlink() else folder.rglob("*")
    names = [path.relative_to(folder) for path in paths if path.is_symlink() or path.is_file()]
    return [name for name in names if name.parts[0] != _RETIRED]


def _replace_files(staging: Path, folder: Path, outdated: re.Pattern[str] | None) -> None:
    new = _files_in(staging)
    old = {path.relative_to(folder) for path in weight_files(folder)}
    old |= {name for name in new if (folder / name).is_file()}
    if outdated is not None:
        old |= {
            Path(p.name) for p in folder.iterdir() if p.is_file() and outdated.fullmatch(p.name)
        }
    # The config leaves first and arrives last, so a mixture of old and new files never loads.
    retiring = staging / _RETIRING
    retiring.mkdir()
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


def _is_config(name: Path) -> bool:
    return name == Path(CONFIG_NAME)


def _flush(path: Path) -> None:
    """A full disk may only show now, and a power cut must not leave named but empty files."""
    if path.is_file():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
