import re
import shlex
import subprocess
import sys
from operator import attrgetter

import pytest
from typer.main import get_command

from runtime import EngineConfig
from tests.conftest import ROOT
from tuner.cli import app
from tuner.config.engine import ClusterSettings, EngineSettings
from tuner.config.study import SearchSettings, Study, Workload


def example(page, language):
    return re.search(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]


@pytest.mark.parametrize(
    ("page", "kind", "key", "value"),
    [
        ("study.md", Study, "memory", 3 * 2**30),
        ("serving.md", EngineConfig, "memory", 3 * 2**30),
        (
            "engines.md",
            Study,
            "engine.flags",
            {"max-model-len": [2048], "kv-cache-dtype": ["auto", "fp8"]},
        ),
        ("tutorial.md", Study, "engine.name", "vllm"),
        ("scaling.md", Study, "cluster.workers", 8),
    ],
)
def test_the_yaml_examples_load(page, kind, key, value, tmp_path):
    (tmp_path / "example.yaml").write_text(example(page, "yaml"))
    assert attrgetter(key)(kind.load(tmp_path / "example.yaml")) == value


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


@pytest.mark.parametrize(
    ("pages", "kinds"),
    [
        (["study.md", "serving.md"], [Study, SearchSettings, Workload, EngineConfig]),
        (["engines.md"], [EngineSettings]),
        (["scaling.md"], [ClusterSettings]),
    ],
)
def test_every_setting_is_documented(pages, kinds):
    text = "".join((ROOT / "docs" / page).read_text() for page in pages)
    keys = {key for kind in kinds for key in kind.model_fields}
    assert {key for key in keys if not re.search(rf"`{key}`|\n{key}:", text)} == set()


def test_the_python_example_runs(toys):
    code = re.sub('target="[^"]+"', f"target={toys.target!r}", example("serving.md", "python"))
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, check=True)
    assert done.stdout
