"""`tuner init`, `run --dry-run`, and what a new user gets wrong."""

import json
import socket
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from types import SimpleNamespace

import psutil
import pytest

from experiments.toy_models import save, save_tokenizer, toy_model
from runtime import UserError
from runtime.ports import free_port
from tests.tuner.worlds import finished_study, world
from tuner.commands.dry_run import dry_run
from tuner.commands.init import init_study
from tuner.commands.options import RunOptions
from tuner.config.study import Study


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


class Hub(BaseHTTPRequestHandler):
    """Answers as the hub does for a model that is `misspelt` or `gated`. As a proxy, it refuses."""

    def do_GET(self):
        status, code, body = 401, "GatedRepo", {}
        if "misspelt" in self.path:
            code = "RepoNotFound"
        elif self.path.startswith("/api/"):
            files = [{"type": "file", "path": "config.json", "size": 2, "oid": "b" * 40}]
            status, body = 200, files if "/tree/" in self.path else {"id": "-", "sha": "a" * 40}
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    do_HEAD = do_CONNECT = do_GET


@pytest.fixture(scope="module")
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("case", "fix"),
    [
        ("misspelt", "Check its spelling, or run `hf auth login`"),
        ("gated", "Accept its terms"),
        ("offline", "the network"),
        ("proxied", "the network"),
        ("unwritable", "set HF_HOME"),
    ],
)
def test_a_model_that_cannot_be_had_is_one_line(case, fix, hub, tuner, tmp_path):
    closed, home = f"127.0.0.1:{free_port()}", tmp_path / "home"
    env = {"HF_ENDPOINT": hub, "HF_HOME": str(home), "no_proxy": "127.0.0.1"}
    env["HF_HUB_ETAG_TIMEOUT"] = "10"  # the default, whatever the caller has set
    if case == "offline":
        env["HF_ENDPOINT"] = f"http://{closed}"
    if case == "proxied":
        env |= {"HF_ENDPOINT": f"https://{closed}", "https_proxy": hub, "no_proxy": ""}
    if case == "unwritable":
        home.touch()
    process = tuner("init", f"some/{case}", cwd=tmp_path, env=env)
    (line,) = process.communicate()[0].splitlines()
    assert (process.returncode, fix in line) == (2, True), line


def test_the_light_commands_never_import_torch_or_pandas(tuner, tmp_path):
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
        assert (process.returncode, imported & {"typer", "torch", "pandas"}) == (status, {"typer"})


@pytest.mark.parametrize("path", ["~no-such-user/x", "9" * 400, "\0.gguf"])
@pytest.mark.parametrize("key", ["target: {}", "target: m\nworkload: {{prompts: {}}}"])
def test_a_name_that_can_be_no_path_is_refused(key, path, tmp_path):
    (tmp_path / "s.yaml").write_text(key.format(json.dumps(path)))
    with pytest.raises(UserError, match="as a path"):
        Study.load(tmp_path / "s.yaml")
