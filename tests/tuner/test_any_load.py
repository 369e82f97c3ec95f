"""An export must not lose to no speculation at loads that its study did not measure."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from tests.tuner.worlds import finished_study, world
from tuner.engines import ENGINES
from tuner.report.exports import export_file
from tuner.search.k_schedule import speedup_at, with_safe_schedule

read = YAML(typ="safe").load


@settings(max_examples=8)
@given(st.floats(0.5, 0.95), st.sampled_from([[1], [2], [1, 4]]), st.integers(1, 40))
def test_a_schedule_keeps_the_tuned_k_and_loses_at_no_other_batch(match, tuned, batch):
    predictor = world(match=match, workload={"concurrency": tuned}, max_batch=40)
    safe = with_safe_schedule(predictor, predictor.base.replace(draft="d", k=3))
    ks = list(safe.schedule.values())
    assert ({safe.k_at(size) for size in tuned}, ks) == ({3}, sorted(ks, reverse=True))
    assert batch <= max(tuned) or speedup_at(predictor, safe, batch) > 0.98


def test_k_falls_where_the_free_rows_end():
    predictor = world()
    fixed = predictor.base.replace(draft="d", k=7)
    safe = with_safe_schedule(predictor, fixed)
    assert speedup_at(predictor, fixed, 16) < 0.7
    assert (safe.k_at(1), safe.k_at(2), safe.k_at(32)) == (7, 3, 0)
    assert with_safe_schedule(predictor, fixed, seconds=0).k == {1: 7, 2: 0}


def test_a_later_look_lowers_k_only_past_the_batches_that_were_measured():
    predictor = world(workload={"rate": 0.1})
    hopeful = predictor.base.replace(draft="d", k={1: 7, 3: 5, 65: 0})
    safe = with_safe_schedule(predictor, hopeful, measured=5)
    assert [safe.k_at(batch) for batch in (1, 2, 3, 5, 7)] == [7, 7, 5, 5, 0]


@pytest.mark.parametrize("search", [{"k": 7}, {"schedules": False}])
def test_a_pinned_k_stays_and_its_header_says_where_it_loses(search, tmp_path):
    predictor = world(search=search)
    fixed = predictor.base.replace(draft="d", k=7)
    _, text = export_file(finished_study(tmp_path, predictor, fixed, trials=2), "builtin", fixed)
    assert read(text)["k"] == 7
    assert "predicted to lose to no speculation from a batch of 5" in text


def test_every_engine_gets_a_schedule_or_the_batch_from_which_it_loses(tmp_path):
    predictor = world()
    view = finished_study(tmp_path, predictor, predictor.base.replace(draft="d", k=7))
    texts = {name: export_file(view, name)[1] for name in ENGINES}
    for name in ("vllm", "aphrodite"):
        ranges = read(texts[name])["speculative-config"]["num_speculative_tokens_per_batch_size"]
        assert (ranges[0], ranges[-1][1:]) == ([1, 1, 7], [128, 0])
    assert read(texts["trtllm"])["speculative_config"]["draft_len_schedule"][128] == 0
    for name, text in texts.items():
        assert ("from a batch of 5" in text) == (name in ("sglang", "llama.cpp"))
        assert "The study measured at 1 at a time. At other batch sizes all is predicted" in text
