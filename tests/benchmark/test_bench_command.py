import json
import sys

import pytest

from bitlinear.benchmark import timing
from bitlinear.cli import main


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(timing, "last_level_cache_bytes", lambda: 1 << 20)
    monkeypatch.setattr(timing.WallClock, "_MIN_SECONDS", 0.0)
    monkeypatch.setattr(timing.WallClock, "_MIN_CALLS", 2)
    monkeypatch.setattr(timing.WallClock, "bandwidth_margin", 100)  # the true cache is larger


def test_a_run_and_its_replay_from_json(device, tmp_path, capsys):
    file = tmp_path / "run.json"
    shape = "4096x4096" if device.type == "cuda" else "512x512"
    arguments = f"bench --shapes {shape} --rows 1 3 --formats b1 --device {device} --dtype bfloat16"
    chosen = ["--contenders", "auto", "fallback", "torch-int4"]
    assert main([*arguments.split(), *chosen, "--json", str(file)]) == 0
    printed, report = capsys.readouterr().out, json.loads(file.read_text())
    assert len(report["measurements"]) == 4 * 2 and len(report["speedups"]) == 3 * 2
    assert report["machine"]["gb_per_s"] > 0 and not report["notes"]
    assert ("times nn.Linear" in printed) == (device.type == "cuda")
    assert main(["bench", "--from-json", str(file)]) == 0
    assert capsys.readouterr().out.split("contender")[1] == printed.split("contender")[1]

    pytest.importorskip("matplotlib")
    assert main(["bench", "--from-json", str(file), "--plot", str(tmp_path / "plot.svg")]) == 0
    drawing = (tmp_path / "plot.svg").read_text()
    assert all(label in drawing for label in ("bitlinear auto", "torch-int4", shape))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--shapes 64", "OUTxIN"),
        ("--shapes 0x64", "OUTxIN"),
        ("--rows 0", "positive"),
        ("--formats int4", "bBASES"),
        ("--formats b5", "bases must be 1 to 4"),
        ("--formats b1g100", "multiple of 64"),
        ("--model bitnet", "presets: bitnet-2b, bonsai-8b"),
        ("--device meta", "only cpu and cuda"),
        ("--device cuda:99", "there is no cuda:99"),
        ("--from-json list.json", "not written by `bitlinear bench`"),
        ("--from-json absent.json", "absent.json"),
        ("--plot plot.png", "pip install matplotlib"),
    ],
)
def test_bad_arguments_stop_it_before_any_timing(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib.backend_bases", None)
    (tmp_path / "list.json").write_text("[]")
    assert main(["bench", *arguments.split()]) == 1
    output = capsys.readouterr()
    assert message in output.err and not output.out
