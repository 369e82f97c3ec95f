import re
import subprocess
import sys

import pytest

from runtime import EngineConfig
from tests.conftest import ROOT
from tuner.spec import Search, Study, Workload


def example(page, language):
    return re.search(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]


@pytest.mark.parametrize(("page", "kind"), [("study.md", Study), ("serving.md", EngineConfig)])
def test_the_yaml_examples_load(page, kind, tmp_path):
    (tmp_path / "example.yaml").write_text(example(page, "yaml"))
    assert kind.load(tmp_path / "example.yaml").memory == 3 * 2**30


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("experiments/*/*.yaml")), ids=lambda path: path.name
)
def test_the_shipped_files_load(path):
    assert "/" in (Study if path.parent.name == "studies" else EngineConfig).load(path).target


def test_every_setting_is_documented():
    text = (ROOT / "docs/study.md").read_text() + (ROOT / "docs/serving.md").read_text()
    keys = {key for kind in (Study, Search, Workload, EngineConfig) for key in kind.model_fields}
    assert {key for key in keys if not re.search(rf"`{key}`|\n{key}:", text)} == set()


def test_the_python_example_runs(toys):
    code = re.sub('target="[^"]+"', f"target={toys.target!r}", example("serving.md", "python"))
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, check=True)
    assert done.stdout
