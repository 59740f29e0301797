"""Whatever a header says, the reader gives a ValueError or a checkpoint that fits its model."""

import json
import random
from dataclasses import replace

import pytest
from published import write_gguf
from test_maple import random_weights, write_maple_gguf
from test_mlx import write_qwen35
from test_qwen35_gguf import bonsai2
from test_rotated_safetensors import PACKING, wide, write_rotated

from bitlinear.checkpoints.binding.matching import match
from bitlinear.checkpoints.binding.skeleton import build_skeleton
from bitlinear.checkpoints.readers import open_checkpoint
from bitlinear.checkpoints.storage import gguf_file

VALUES = [None, 0, -1, 1, 3, 2**31, 0.5, True, "", "x", [], [0], ["x"], [[1]], [1.5] * 4]
TRIES = 40


def opens(path):
    try:
        checkpoint = open_checkpoint(path)
        match(build_skeleton(checkpoint), checkpoint)
    except ValueError:
        return False
    return True


@pytest.mark.parametrize(
    "write",
    [
        lambda path: write_gguf(path, "qwen35", *bonsai2()[1:]),
        lambda path: write_maple_gguf(path, random_weights(), "TQ2_0"),
    ],
)
def test_gguf(tmp_path, monkeypatch, write):
    path, rng, outcomes = write(tmp_path / "m.gguf"), random.Random(0), set()
    sound = gguf_file.open_gguf(path)
    for _ in range(TRIES):
        file = replace(sound, metadata=dict(sound.metadata), tensors=dict(sound.tensors))
        if rng.random() < 0.6:
            file.metadata[rng.choice(sorted(file.metadata))] = rng.choice(VALUES)
        else:
            info = file.tensors.pop(rng.choice(sorted(file.tensors)))
            shape = rng.choice([None, info.shape[::-1], (info.size,), (1, *info.shape)])
            file.tensors.update({info.name: replace(info, shape=shape)} if shape else {})
        monkeypatch.setattr(gguf_file, "open_gguf", lambda _, file=file: file)
        outcomes.add(opens(path))
    assert False in outcomes


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (lambda folder: write_qwen35(folder, schema=2), "config.json"),
        (lambda folder: write_rotated(folder, wide("Llama")), PACKING),
    ],
)
def test_json(tmp_path, write, name):
    write(tmp_path)
    sound, rng, outcomes = (tmp_path / name).read_text(), random.Random(0), set()
    for _ in range(TRIES):
        owner = fields = json.loads(sound)
        while True:
            key = rng.choice(list(owner) if isinstance(owner, dict) else range(len(owner)))
            if not (isinstance(owner[key], dict | list) and owner[key] and rng.random() < 0.8):
                break
            owner = owner[key]
        owner[key] = rng.choice([*VALUES, {}, {"x": 1}])
        (tmp_path / name).write_text(json.dumps(fields))
        outcomes.add(opens(tmp_path))
    assert False in outcomes
