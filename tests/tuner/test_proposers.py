"""Every proposer must pass these tests, in the engine and in replay."""

import pytest

from runtime import EngineConfig, UserError
from runtime.proposers.registry import DRAFTS_WITHOUT_MODEL, HEAD_KINDS, draft_name, proposer_for
from tests.helpers import counted, mixed_params, outputs, prompts
from tests.tuner.worlds import real_and_replayed

# A draft is a keyword, or the name of one of the toy models.
CASES = {
    "ngram": {"draft": "ngram"},
    "suffix": {"draft": "suffix"},
    "model": {"draft": "draft"},
    "useless model": {"draft": "useless"},
    "model that also copies": {"draft": "draft", "copy_from": 2},
}


@pytest.fixture(params=CASES)
def knobs(request, toys):
    case = CASES[request.param]
    return case | {"draft": getattr(toys, case["draft"], case["draft"])}


def repeating(count, longest=70):
    """Return prompts that end as they begin, so that a lookup finds a match."""
    return [prompt + prompt[:5] for prompt in prompts(count, longest=longest)]


def test_the_cases_cover_every_proposer_that_the_engine_runs():
    tested = {proposer_for(case["draft"]).kind for case in CASES.values()}
    assert tested == {*DRAFTS_WITHOUT_MODEL, "model"} - {"none"}


@pytest.mark.parametrize("batch", [1, 2, 32])
@pytest.mark.parametrize("k", [1, 2, 6])
def test_it_changes_no_token(knobs, k, batch, engine_with):
    inputs, params = repeating(batch), mixed_params(batch + 1)[1:]
    wanted = outputs(engine_with(), inputs, params)
    engine = engine_with(**knobs, k=k)
    got, counters = counted(engine, inputs, params)
    assert got == wanted
    assert len(counters.drafted_per_position) <= k
    assert counters.draft_tokens or (batch < 32 and not engine.config.proposer.needs_kv)


def test_preemption_changes_no_token(knobs, engine_with):
    inputs, params = prompts(16, longest=20), mixed_params(16, max_tokens=70, ignore_eos=True)
    wanted = outputs(engine_with(), inputs, params)
    got, counters = counted(engine_with(**knobs, memory="480KiB", verify_chunk=8), inputs, params)
    assert got == wanted
    assert counters.preemptions > 0


def test_it_uses_just_what_it_says_that_it_needs(knobs, engine_with, monkeypatch):
    engine = engine_with(**knobs)
    scheduler, proposer = engine.scheduler, engine.config.proposer
    lookup, lookups, draft_blocks = scheduler.executor.lookup, [], []
    monkeypatch.setattr(scheduler.executor, "lookup", lambda *x: lookups.append(x) or lookup(*x))
    scheduler.reset()
    observers = [*scheduler.on_step, lambda *_: draft_blocks.append(scheduler.draft_pool.used)]
    monkeypatch.setattr(scheduler, "on_step", observers)
    outputs(engine, repeating(4), mixed_params(4))
    assert bool(lookups) == proposer.needs_last_token
    assert any(draft_blocks) == bool(scheduler.capacity.draft_weight_bytes) == proposer.needs_kv


@pytest.mark.parametrize("concurrency", [1, 5])
@pytest.mark.parametrize("k", [1, 6, {1: 4, 3: 0}], ids=str)
def test_replay_gives_exactly_the_engines_counters(knobs, k, concurrency, worker, recorded):
    real, replayed = real_and_replayed(worker, recorded, concurrency, **knobs, k=k)
    assert real == replayed
    assert real.drafts
    recorded_for_it = knobs["draft"] in recorded.simulator.record.guesses
    assert recorded_for_it == proposer_for(knobs["draft"]).records_guesses


def test_the_target_as_its_own_draft_is_always_right(toys, engine_with):
    inputs, params = repeating(8), mixed_params(8)
    wanted = outputs(engine_with(), inputs, params)
    got, counters = counted(engine_with(draft=toys.target, k=6), inputs, params)
    assert (got, counters.accepted_tokens) == (wanted, counters.draft_tokens)


@pytest.mark.parametrize("draft", ["none", "ngram", "suffix", "a/b", "c:/d", "eagle3:a/b", "mtp"])
def test_a_name_reads_back_as_written(draft):
    proposer = EngineConfig(target="t", draft=draft).proposer
    assert draft_name(proposer.kind, proposer.model) == draft


@pytest.mark.parametrize("kind", HEAD_KINDS)
def test_the_engine_refuses_a_proposer_that_needs_hidden_states(kind, engine_with):
    with pytest.raises(UserError, match="cannot run"):
        engine_with(draft=f"{kind}:some/head")
