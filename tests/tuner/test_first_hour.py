"""`tuner init`, `run --dry-run`, and what a new user gets wrong."""

import json
import socket
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from experiments.toy_models import save, save_tokenizer, toy_model
from runtime import UserError
from runtime.ports import free_port
from tests.tuner.worlds import finished_study, world
from tuner.commands.dry_run import dry_run
from tuner.commands.init import init_study
from tuner.commands.run import RunOptions
from tuner.spec import Study


@pytest.fixture
def written(toys, tmp_path):
    init_study(toys.target, [toys.draft], "builtin", tmp_path / "study.yaml")
    return tmp_path / "study.yaml"


def test_init_writes_a_study_whose_comments_are_settings(written, toys, capsys):
    assert Study.load(written).drafts == ["ngram", toys.draft]
    dry_run(written, RunOptions())
    said = capsys.readouterr().out
    assert "Download: nothing.\nMemory: at most 752 KiB of weights" in said
    with pytest.raises(UserError, match="exists already"):
        init_study(toys.target, [], "builtin", written)
    lines = (line.replace("# ", "", "# " in line[:4]) for line in written.read_text().splitlines())
    written.write_text("\n".join(lines))
    assert Study.load(written).slo == {"ttft_p95": 2, "tpot_p95": 0.15}


def test_init_refuses_a_draft_with_another_tokenizer(toys, tmp_path):
    stranger = save(toy_model(), tmp_path / "stranger")
    save_tokenizer(Path(stranger), reverse=True)
    with pytest.raises(UserError, match="tokenizers differ"):
        init_study(toys.target, [stranger], "vllm", tmp_path / "study.yaml")
    assert not (tmp_path / "study.yaml").exists()


def test_a_dry_run_finds_a_taken_port_and_too_little_memory(written, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match="port"):
        dry_run(written, RunOptions(dashboard_port=taken.getsockname()[1]))
    written.write_text(written.read_text() + "device: cpu")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**10))
    with pytest.raises(UserError, match="need 752 KiB of memory and 1 KiB is free"):
        dry_run(written, RunOptions())


def test_no_network_is_one_line(tuner, tmp_path):
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}", "HF_HOME": str(tmp_path)}
    process = tuner("init", "some/model", cwd=tmp_path, env=env)
    (line,) = process.communicate()[0].splitlines()
    assert (process.returncode, "the network" in line) == (2, True)


def test_the_light_commands_never_import_torch(tuner, tmp_path):
    predictor = world()
    finished_study(tmp_path, predictor, predictor.base.replace(draft="d"))
    (tmp_path / "p.txt").write_text("Hello")
    commands = {
        ("export", tmp_path, "--to", "vllm", "--unverified"): 0,
        ("workload", tmp_path / "p.txt"): 0,
        ("watch", f"127.0.0.1:{free_port()}", "--once", "--study", tmp_path): 2,
        ("monitoring", "--study", tmp_path): 0,
    }
    for command, status in commands.items():
        process = tuner(*command, cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"})
        imported = {
            line.rpartition("|")[2].strip() for line in process.communicate()[0].split("\n")
        }
        assert (process.returncode, "typer" in imported, "torch" in imported) == (
            status,
            True,
            False,
        )


@pytest.mark.parametrize("path", ["~no-such-user/x", "9" * 400, "\0.gguf"])
@pytest.mark.parametrize("key", ["target: {}", "target: m\nworkload: {{prompts: {}}}"])
def test_a_name_that_can_be_no_path_is_refused(key, path, tmp_path):
    (tmp_path / "s.yaml").write_text(key.format(json.dumps(path)))
    with pytest.raises(UserError, match="as a path"):
        Study.load(tmp_path / "s.yaml")
