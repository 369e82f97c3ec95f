import subprocess

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML

from runtime import EngineConfig, UserError
from tests.tuner.worlds import finished_study, world
from tuner.commands.export import export_study
from tuner.engines import ENGINES
from tuner.engines.adapter import Export
from tuner.engines.files import fresh_file
from tuner.report.exports import export_file
from tuner.report.trial_table import trials_csv

read = YAML(typ="safe").load


@pytest.fixture(scope="module")
def view(tmp_path_factory):
    predictor = world()
    best = predictor.base.replace(draft="d", k={1: 5, 8: 2, 32: 0}, prefill_chunk=128)
    return finished_study(tmp_path_factory.mktemp("study"), predictor, best)


def run_script(script, folder):
    """The arguments that it gives llama-server."""
    (folder / "llama-server").write_text('#!/bin/sh\nprintf "%s\\n" "$@"')
    (folder / "llama-server").chmod(0o755)
    env = {"PATH": str(folder), "TARGET_GGUF": "a b.gguf", "DRAFT_GGUF": "d.gguf"}
    done = subprocess.run(
        ["/bin/sh", "-c", script], env=env, capture_output=True, text=True, check=True
    )
    assert not done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize("engine", ["vllm", "aphrodite"])
def test_vllm_takes_the_schedule_as_ranges_and_pins_revisions(engine, view):
    exported = read(export_file(view, engine)[1])
    assert exported["speculative-config"] == {
        "method": "draft_model",
        "model": "d",
        "revision": "bbb",
        "num_speculative_tokens": 5,
        "num_speculative_tokens_per_batch_size": [[1, 7, 5], [8, 31, 2], [32, 128, 0]],
    }
    assert (exported["revision"], exported["max-num-batched-tokens"], exported["max-num-seqs"]) == (
        "aaa",
        128,
        63,
    )


def test_tensorrt_takes_the_schedule_by_upper_bounds(view):
    speculation = read(export_file(view, "trtllm")[1])["speculative_config"]
    assert (speculation["max_draft_len"], speculation["draft_len_schedule"]) == (
        5,
        {7: 5, 31: 2, 128: 0},
    )


def test_an_engine_without_schedules_gets_the_best_fixed_k_and_is_told(view, tmp_path):
    text = export_file(view, "sglang")[1]
    assert "Left out, as sglang lacks them: this k schedule" in text
    assert [
        read(text)[f"speculative-{key}"] for key in ("num-steps", "eagle-topk", "num-draft-tokens")
    ] == [7, 1, 8]
    arguments = " ".join(run_script(export_file(view, "llama.cpp")[1], tmp_path))
    assert "--spec-type draft-simple --spec-draft-n-max 7 --model-draft d.gguf" in arguments


@pytest.mark.parametrize("engine", ENGINES)
def test_no_speculation_is_exported_switched_off(engine, view):
    text = export_file(view, engine, view.predictor.base)[1]
    assert not [line for line in text.splitlines() if "spec" in line and not line.startswith("#")]


def test_an_export_not_measured_on_its_engine_needs_the_flag(view, tmp_path):
    with pytest.raises(UserError, match="--unverified"):
        export_study(view.folder.path, "vllm", tmp_path / "v.yaml", unverified=False)
    assert not (tmp_path / "v.yaml").exists()
    export_study(view.folder.path, "VLLM", tmp_path / "v.yaml", unverified=True)
    assert "Measured on made up" in (tmp_path / "v.yaml").read_text()


@given(st.text("a #:'\"\n\r\x85$(`)&*!-{", min_size=1).map(lambda text: f"m{text}m"))
def test_model_names_stay_data(tmp_path_factory, name):
    export = Export(EngineConfig(target=name, draft=name), {})
    assert read(fresh_file(ENGINES["vllm"], export, name))["speculative-config"]["model"] == name
    assert read(fresh_file(ENGINES["sglang"], export, name))["model-path"] == name
    assert (
        read(fresh_file(ENGINES["trtllm"], export, name))["speculative_config"]["speculative_model"]
        == name
    )
    assert run_script(
        fresh_file(ENGINES["llama.cpp"], export, name), tmp_path_factory.mktemp("sh")
    )[:2] == [
        "--model",
        "a b.gguf",
    ]


def test_formulas_stay_text_in_the_trials_csv():
    frame = pd.DataFrame({"draft": ["=1+1", " @x", "a-b"], "value": [-1.5, 2, 3]})
    assert trials_csv(frame).splitlines()[1:] == [
        "'=1+1,-1.5,predicted",
        "' @x,2.0,predicted",
        "a-b,3.0,predicted",
    ]
