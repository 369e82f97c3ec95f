import re
import shlex
import subprocess
import sys

import pytest
from typer.main import get_command

from runtime import EngineConfig
from tests.conftest import ROOT
from tuner.cli import app
from tuner.placement import Cluster, EngineChoice
from tuner.spec import Search, Study, Workload


def example(page, language):
    return re.search(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]


@pytest.mark.parametrize("page", ["study.md", "serving.md", "engines.md", "scaling.md"])
def test_the_yaml_examples_load(page, tmp_path):
    (tmp_path / "example.yaml").write_text(example(page, "yaml"))
    kind = EngineConfig if page == "serving.md" else Study
    assert "SmolLM2" in kind.load(tmp_path / "example.yaml").target


PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def test_every_command_in_the_docs_is_one_that_tuner_takes():
    lines = re.findall(r"^tuner .*", "".join(page.read_text() for page in PAGES), re.MULTILINE)
    commands = get_command(app).commands
    for _, name, *arguments in map(shlex.split, lines):
        commands[name].make_context(name, arguments)
    assert len(lines) > 10


def test_every_link_leads_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.is_file(), (page.name, file)
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            slugs = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert anchor in slugs, (page.name, anchor)


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("experiments/*/*.yaml")), ids=lambda path: path.name
)
def test_the_shipped_files_load(path):
    assert "/" in (Study if path.parent.name == "studies" else EngineConfig).load(path).target


def test_every_setting_is_documented():
    text = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    kinds = Study, Search, Workload, EngineConfig, EngineChoice, Cluster
    keys = {key for kind in kinds for key in kind.model_fields}
    assert {key for key in keys if not re.search(rf"`{key}`|\n{key}:", text)} == set()


def test_the_python_example_runs(toys):
    code = re.sub('target="[^"]+"', f"target={toys.target!r}", example("serving.md", "python"))
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, check=True)
    assert done.stdout
