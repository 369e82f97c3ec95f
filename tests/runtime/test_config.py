import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

from runtime import EngineConfig, UserError
from runtime.config import DraftLength, KvShare
from runtime.units import Duration, Size, format_size

CLEAN = (
    "# café\ntarget: org/model\nmemory: 1536MiB\ndraft: ngram\nk: {1: 5, 8: 0}\ndtype: bfloat16\n"
)


def load(tmp_path, content):
    path = tmp_path / "tuned.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return EngineConfig.load(path)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        "Target: org/model\nMEMORY: 1,5 gib\nDraft: N-Gram\nK: {'8': 0, 1: 5, 4: 5}\nDType: BF16\n"
        "prefill-chunk:\n",
    ],
)
def test_a_config_as_people_save_it_is_the_clean_one(content, tmp_path):
    assert load(tmp_path, content) == load(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("target: m\nprefil_chunk: 3", "did you mean `prefill_chunk`"),
        ("k: 3", "`target` is missing"),
        ("target: m\nk: 99", "`k`: use a whole number from 0 to 32"),
        ("target: m\nk: {4: 2}", "smallest batch size"),
        ("target: m\nk: 2\nk: 3", "line 3.*duplicate key"),
        ("target: m\nk: 2\nK: 3", "given twice"),
        ("target: m\nmemory: 1,500 MB", "`memory`: write an amount"),
        ("target: m\ndraft_kv_share: 10", "such as 0.1 or 10%"),
        ("target: m\nformat_version: 2", "newer"),
        ("target: m\ndraft: d\nverification: synthetic", "needs a rate"),
        ("target:m", "space after each colon"),
        ("target: " + "[" * 5000, "nested too deeply"),
        ("target: m\n" + "#" * 300_000, "over the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named(content, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load(tmp_path, content)


def test_model_folders_are_found_beside_the_config(tmp_path):
    (tmp_path / "m").mkdir()
    assert load(tmp_path, "target: m").target == str(tmp_path / "m")


@pytest.mark.parametrize(
    ("text", "seconds"), [("150ms", 0.15), ("2 S", 2), ("1h 30min", 5400), ("0,5s", 0.5), (3, 3)]
)
def test_durations(text, seconds):
    assert TypeAdapter(Duration).validate_python(text) == pytest.approx(seconds)


@given(st.integers(1, 2**50))
def test_sizes_round_trip(size):
    assert TypeAdapter(Size).validate_python(format_size(size)) == size


@given(
    st.sampled_from([Size, Duration, DraftLength, KvShare]),
    st.recursive(
        st.text("0123456789.,e-% gimsbh²") | st.floats() | st.integers() | st.booleans(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text("012x") | st.integers(), inner),
        max_leaves=4,
    ),
)
def test_parsers_return_what_they_accept_again_or_refuse_cleanly(kind, value):
    adapter = TypeAdapter(kind)
    try:
        parsed = adapter.validate_python(value)
    except ValidationError:
        return
    assert adapter.validate_python(parsed) == parsed
