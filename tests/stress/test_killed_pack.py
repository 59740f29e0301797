"""SIGKILL at any moment of `pack` leaves the earlier output or the new one, whole."""

import os
import random
import shutil
import signal
import sys
import threading
import warnings
from itertools import count

import pytest
import torch
from checkpoint_fixtures import command, snapshot
from safetensors.torch import save_file
from torch import nn
from tqdm import tqdm

import bitlinear

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forks"),
    pytest.mark.filterwarnings("ignore:.*fork", "ignore:a process was killed"),
]


def network():
    return nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)))


def pack_until(is_fatal, *arguments):
    """Run `pack` in a child that dies at the first call that `is_fatal`. True if it died."""
    if not (child := os.fork()):

        def watch(frame, event, function):
            if event in ("c_call", "c_return") and is_fatal(function):
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
            tqdm.set_lock(threading.RLock())  # its own is shared, and a dead child could hold it
            sys.setprofile(watch)
            os._exit(command("pack", *arguments))
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


@pytest.fixture(params=[False, True], ids=["new folder", "over a model"])
def kill_pack(request, tmp_path):
    """Kills one run, and checks what it left."""
    replacing, out = request.param, tmp_path / "work" / "out"
    whole = {}
    for name in ("old", "new"):
        source = tmp_path / f"{name}-source"
        source.mkdir()
        save_file(network().state_dict(), source / "model.safetensors")
        (source / "tokenizer_config.json").write_text(f'{{"name": "{name}"}}')
        assert command("pack", source, tmp_path / name, "--bases", len(whole) + 3) == 0
        whole[name] = snapshot(tmp_path / name)
    users_own = {"notes.txt": b"mine"} if replacing else {}

    def run(is_fatal):
        shutil.rmtree(out.parent, ignore_errors=True)
        if replacing:
            shutil.copytree(tmp_path / "old", out)
            (out / "notes.txt").write_bytes(b"mine")
        died = pack_until(is_fatal, source, out, "--bases", 4, "--force")
        if not replacing and not out.exists():
            assert died
            return died
        # Other readers go by the config, and must never find it beside another model's files.
        had_config = (out / "config.json").exists()
        visible_at_once = visible()
        with warnings.catch_warnings(record=True, action="always") as said:
            bitlinear.load_into(network(), out)
        allowed = ["new", "old"] if replacing and died else ["new"]
        assert visible() in [whole[name] | users_own for name in allowed]
        assert visible() == visible_at_once if had_config else "killed" in str(said[0].message)
        return died

    def visible():
        return {name: data for name, data in snapshot(out).items() if not name.startswith(".")}

    return run


def test_a_kill_before_and_after_every_change_to_the_disk(kill_pack):
    changes = {os.rename, os.replace, os.mkdir, os.unlink, os.rmdir, os.fsync}
    for fatal in count():
        seen = count()
        if not kill_pack(lambda f, seen=seen, fatal=fatal: f in changes and next(seen) == fatal):
            break
    assert fatal > 10


def test_kills_at_random_moments(kill_pack):
    def dies_at(fatal):
        seen = count()
        return kill_pack(lambda _: next(seen) == fatal)

    calls = 1024
    while dies_at(calls):
        calls *= 2
    rng = random.Random(0)
    assert sum(dies_at(rng.randrange(calls)) for _ in range(20)) >= 5


def test_a_model_written_by_hand_after_a_kill_is_left_alone(tmp_path):
    source, out, other = tmp_path / "weights.safetensors", tmp_path / "out", tmp_path / "other"
    save_file(network().state_dict(), source)
    assert command("pack", source, out) == command("pack", source, other, "--bases", 4) == 0
    assert pack_until(lambda _: not (out / "config.json").exists(), source, out, "--force")
    shutil.copytree(other, out, dirs_exist_ok=True)
    assert bitlinear.load_into(network(), out)[0].packed.bases == 4
