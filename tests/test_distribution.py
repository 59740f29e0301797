"""What an installed copy needs is in the wheel, and works away from the checkout."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
SHIPPED = {
    "bitlinear": "bitlinear",
    "kernels": "bitlinear/kernels",
    "models/presets": "bitlinear/presets",
}

USE = """
import sys
sys.path.insert(0, sys.argv[1])
import torch, bitlinear
from bitlinear.backends.cuda.compiler import KERNELS
from bitlinear.benchmark.workloads import presets
assert all(str(path).startswith(sys.argv[1]) for path in (KERNELS, presets()["bitnet-2b"]))
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
x = torch.randn(3, 64)
before = model(x)
bitlinear.convert(model)
assert isinstance(model[0], bitlinear.BitLinear)
assert (model(x) - before).norm() < 0.1 * before.norm()
"""


def test_the_wheel_holds_every_source_file_and_runs(tmp_path):
    source = tmp_path / "source"
    for folder in SHIPPED:
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    expected = {
        (installed / path.relative_to(source / folder)).as_posix()
        for folder, installed in SHIPPED.items()
        for path in (source / folder).rglob("*.*")
    }
    build = [sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert not expected - set(wheel.namelist())
        wheel.extractall(tmp_path / "site")
    subprocess.run([sys.executable, "-c", USE, tmp_path / "site"], check=True, cwd=tmp_path)
