"""The scripts of the Python guide."""

import ast
import functools
import re
import subprocess
import sys
from pathlib import Path

import pytest

import cupool
from children import SECONDS_ALLOWED

GUIDE = (Path(__file__).parents[2] / "docs/guide-python.md").read_text()
SCRIPTS = {
    section.partition("\n")[0]: script
    for section in GUIDE.split("\n## ")
    for script in re.findall(r"```python\n(.*?)```", section, re.DOTALL)
}


@pytest.mark.parametrize("title", SCRIPTS)
def test_a_script_compiles_and_uses_only_names_that_cupool_has(title):
    assert len(SCRIPTS) == GUIDE.count("```python")
    for node in ast.walk(ast.parse(SCRIPTS[title])):
        if isinstance(node, ast.Attribute) and re.fullmatch(r"cupool[.\w]+", name := ast.unparse(node)):
            functools.reduce(getattr, name.split(".")[1:], cupool)


@pytest.mark.gpu("torch", "cupy")
@pytest.mark.parametrize("title", SCRIPTS)
def test_a_script_runs(title, tmp_path):
    command = [sys.executable, "-c", SCRIPTS[title]]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=SECONDS_ALLOWED)
    assert ended.returncode == 0, ended.stderr
