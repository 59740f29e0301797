import json
import re
from pathlib import Path

import pytest
from checkpoint_fixtures import packed_layers, tiny_model

from bitlinear.checkpoints.manifest import Manifest


def examples(page, language):
    text = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def test_the_examples_run(tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    monkeypatch.chdir(tmp_path)
    tiny_model().save_pretrained("float-model")
    names = {}
    for example in examples("checkpoints.md", "python") + examples("formats.md", "python"):
        exec(example, names)
    assert len(packed_layers(names["model"])) == 6 and len(packed_layers(names["net"])) == 2
    assert names["packed"].unpack().tolist() == [[0.75, 0, 0, 0]]


def test_the_documented_config_is_what_we_write():
    (example,) = examples("checkpoints.md", "json")
    config = json.loads(example)["quantization_config"]
    assert Manifest.from_json(config).to_json() == config
