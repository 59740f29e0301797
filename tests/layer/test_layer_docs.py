import re
from pathlib import Path


def test_the_examples_run(fake_backend):
    fake_backend()
    page = (Path(__file__).parents[2] / "docs" / "layers.md").read_text(encoding="utf-8")
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
    assert [check.name for check in names["checks"]] == ["0"]
