"""The examples in the README and the docs."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]


def fenced(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def run_python(page, **names):
    """Run a page's examples one after another, and return the names that they define."""
    examples = fenced(page, "python")
    assert examples, f"{page} has no examples"
    for example in examples:
        exec(compile(example, page, "exec"), names)
    return names


def commands(page):
    """The arguments of each `bitlinear` command that a page shows in a code block."""
    text = (ROOT / page).read_text("utf-8").replace("\\\n", " ")
    lines = re.findall(r"^(?:    )?bitlinear (.*)", text, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]
