"""A user's own file for an engine, with only the tuned keys changed."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime import EngineConfig, UserError
from tuner.backends.external.setup import base_file
from tuner.config.study import Study
from tuner.engines import LAUNCHABLE
from tuner.engines.files import BaseFile

PLAIN = EngineConfig(target="/m.gguf", prefill_chunk=2048)
LLAMA = LAUNCHABLE["llama.cpp"]


def users(engine, text, folder, encoding="utf-8"):
    (folder / "base").write_bytes(text.encode(encoding))
    choice = {"name": engine, "base": str(folder / "base")}
    base = base_file(Study.parse({"target": "/m.gguf", "engine": choice}))
    base.chunk = 2048
    return base


@pytest.mark.parametrize(
    ("engine", "draft", "k"),
    [
        (engine, draft, k)
        for engine, adapter in LAUNCHABLE.items()
        for draft in ("ngram", "/d.gguf", "eagle3:/e.gguf", "mtp")
        for k in (3, {1: 4, 8: 0})[: 1 + adapter.schedules]
    ],
)
def test_speculation_reads_back_as_written_and_comes_off_again(engine, draft, k):
    start = BaseFile(engine, LAUNCHABLE[engine].write({"max-running-requests": 128}))
    tuned = BaseFile(engine, start.tuned(PLAIN.replace(draft=draft, k=k), {}))
    assert tuned.drafting == (draft, k)
    assert tuned.tuned(PLAIN.replace(draft=draft, k=k), {}) == tuned.text
    assert tuned.tuned(PLAIN, {}) == start.text


@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_vllms_file_keeps_all_but_the_tuned_keys(encoding, end, tmp_path):
    kept = [
        "# Live since spring.",
        "model: /m.gguf",
        "quantization: 'off'  # as text",
        "enable-lora: true",
    ]
    own = """speculative_config: '{"model": "/d", "num_speculative_tokens": 2, "other": 1}'"""
    base = users("vllm", end.join([*kept, own, "max_num_batched_tokens: 2048"]), tmp_path, encoding)
    text = base.tuned(PLAIN.replace(draft="/d", k=5, prefill_chunk=512), {})
    assert text.splitlines()[:4] == kept
    assert "max_num_batched_tokens: 512" in text
    assert base.options(text)["speculative-config"] == {
        "model": "/d",
        "num_speculative_tokens": 5,
        "other": 1,
    }


def test_a_gguf_file_may_be_a_link_as_in_the_hubs_cache(tmp_path):
    (tmp_path / "m.gguf").symlink_to("0a1b2c")
    (tmp_path / "s.yaml").write_text("{target: m.gguf, engine: llama.cpp}")
    options = base_file(Study.load(tmp_path / "s.yaml")).options()
    assert options["model"] == str(tmp_path / "m.gguf")


def test_llamas_lookup_never_matches_more_than_it_copies():
    base = BaseFile("llama.cpp", "llama-server -m /m.gguf")
    options = base.options(base.tuned(PLAIN.replace(draft="ngram", k=1), {}))
    assert (options["spec-ngram-simple-size-n"], options["spec-ngram-simple-size-m"]) == ("1", "1")


def test_llamas_script_is_read_as_people_write_it(tmp_path):
    script = (
        "#!/bin/bash\n# It's llama-server --wrong\nset -e\ncd /srv\n"
        "exec /opt/bin/llama-server -m /m.gguf -ngl -1 \\\r\n"
        "  --lora a --lora 'b #1' -np 2 --api-key s3cret -md /d.gguf \\\n"
        '  --spec-type draft-simple "$@" 2>&1 | tee log  # all of it\necho --done\n'
    )
    base = users("llama.cpp", script, tmp_path)
    assert base.options() == {
        "model": "/m.gguf",
        "-ngl": "-1",
        "lora": ["a", "b #1"],
        "parallel": "2",
        "api-key": "s3cret",
        "model-draft": "/d.gguf",
        "spec-type": "draft-simple",
    }
    assert base.changes(PLAIN.replace(draft="/d.gguf", k=6), {}) == ['+ spec-draft-n-max: "6"']
    assert "s3cret" not in base.hide(base.text)


@pytest.mark.parametrize(
    ("engine", "text", "cause"),
    [
        ("llama.cpp", "llama-server -m $MODEL", "shell variable"),
        ("llama.cpp", "vllm serve m", "must hold a `llama-server` command"),
        ("llama.cpp", "llama-server -m 'open", "No closing quotation"),
        ("vllm", "speculative-config: {method: medusa}", "cannot vary the method `medusa`"),
        ("vllm", "speculative-config: '{'", "base: Expecting"),
        ("sglang", "model-path: [", "not valid YAML"),
    ],
)
def test_a_file_that_cannot_be_used_names_the_cause(engine, text, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        users(engine, text, tmp_path)


VALUES = st.text("a #;&|<>'\"\n\\$`2", min_size=1).map("v{}".format)


@given(
    st.dictionaries(st.sampled_from(["model", "-ngl", "lora"]), VALUES | st.just(True), min_size=1)
)
def test_a_command_line_reads_back_as_written(options):
    assert LLAMA.parse(LLAMA.write(options, "it's a comment")) == options
