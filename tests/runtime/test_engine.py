import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from experiments.toy_models import save, toy_model
from runtime import Engine, SamplingParams, UserError
from runtime.errors import BudgetError, RequestError
from runtime.models.library import ModelLibrary
from runtime.models.weights import stored_weights
from runtime.proposers.adaptive import PassCosts
from tests.helpers import GREEDY, counted, mixed_params, outputs, prompts

TIGHT = {"memory": "480KiB", "verify_chunk": 8}  # about a dozen blocks


@pytest.mark.parametrize(
    "knobs",
    [
        {"k": 11, "tree_depth": 4},
        {"k": 3, "tree_depth": 6, "verify_chunk": 9, "prefill_chunk": 30},
        {"k": 32, "tree_depth": 2, "copy_from": 2},
        {"k": 7, "tree_depth": 3, "memory": "560KiB", "verify_chunk": 8},
        {"k": 32, "tree_depth": 32},
        {"k": {1: 13, 3: 6, 6: 2}, "tree_depth": 8},
        {"k": "auto", "tree_depth": 6},
        {"k": "auto", "tree_depth": 6, "copy_from": 2},
        {"k": "auto", "copy_from": 2},
        {"k": "auto", "draft": "suffix"},
        {"k": 6, "draft": "suffix"},
    ],
    ids=str,
)
def test_trees_copying_and_k_auto_change_no_token(knobs, toys, engine_with, monkeypatch):
    costs = PassCosts(lambda rows: max(rows, 30), lambda rows: 1)  # toys are too quick to pay
    monkeypatch.setattr("runtime.engine.time_passes", lambda *_: costs)
    inputs, params = [p + p[:5] for p in prompts(12, longest=30)], mixed_params(12, max_tokens=45)
    params[1] = params[1].replace(frequency_penalty=1, logprobs=1)
    wanted = outputs(engine_with(), inputs, params)
    got, counters = counted(engine_with(**{"draft": toys.draft} | knobs), inputs, params)
    assert got == wanted
    assert counters.accepted_tokens


@pytest.mark.parametrize(("shared", "salt"), [(True, None), (True, "private"), (False, None)])
def test_requests_learn_from_each_other_only_when_asked(shared, salt, engine_with):
    engine, params = (
        engine_with(draft="suffix", lookup_across_requests=shared),
        SamplingParams(seed=1, max_tokens=40, ignore_eos=True),
    )
    (first,) = engine.generate([[1, 2]], params)
    second = engine.prepare([1, 2], params, salt).request
    engine.scheduler.add(second)
    while engine.scheduler.busy:
        engine.step()
    assert second.output == first.tokens
    assert (second.accepted_tokens > first.accepted_tokens + 15) == (shared and not salt)


def test_k_auto_times_its_own_passes_without_disturbing_running_requests(toys, base, engine_with):
    engine = Engine(base.replace(draft=toys.draft))
    reader = engine.prepare([1] * 40, GREEDY)
    engine.scheduler.add(reader.request)
    engine.step()
    engine.reconfigure(engine.config.replace(k="auto"))
    while engine.scheduler.busy:
        engine.step()
    assert [reader.request.output] == outputs(engine_with(), [[1] * 40], GREEDY)
    assert all(0 < cost(1) <= cost(100) <= cost(9000) for cost in engine.scheduler.pass_costs)


def test_a_trees_leaves_add_accepted_tokens(toys, engine_with):
    chain, tree = (
        counted(
            engine_with(draft=toys.draft, **knobs), prompts(12), mixed_params(12, max_tokens=45)
        )[1]
        for knobs in ({"k": 3}, {"k": 9, "tree_depth": 3})
    )
    assert tree.request_steps < 0.9 * chain.request_steps


def test_a_tree_goes_on_below_a_runner_up(toys, engine_with, monkeypatch):
    def steps():
        engine = engine_with(draft=toys.draft, k=12, tree_depth=3)
        return counted(engine, prompts(12), mixed_params(12, max_tokens=45))[1].request_steps

    wide = steps()
    monkeypatch.setattr("runtime.proposers.draft_model.beam_width", lambda k: 1)
    assert wide < 0.98 * steps()


def test_an_unsure_draft_stops_before_the_trees_depth(toys, engine_with):
    engine, depths = engine_with(draft=toys.draft, k=12, tree_depth=12), []
    engine.scheduler.on_step.append(lambda step, _: depths.append(step[0].depth))
    outputs(engine, prompts(1), SamplingParams(seed=0, max_tokens=200, ignore_eos=True))
    engine.scheduler.on_step.pop()
    assert min(depths[1:-4]) == 2 < max(depths)


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_a_tree_leaves_the_draft_the_kv_of_the_accepted_text(kernels, toys, base):
    def draft_kv(**knobs):
        engine = Engine(base.replace(draft=toys.draft, kernels=kernels, **knobs))
        request = engine.prepare([1, 2, 3], SamplingParams(seed=0, ignore_eos=True)).request
        engine.scheduler.add(request)
        while len(request.tokens) < 100:
            engine.step()
        return torch.as_tensor(engine.scheduler.executor._pools[1]._cache[request.draft.blocks[:6]])

    torch.testing.assert_close(draft_kv(k=12, tree_depth=5), draft_kv(k=1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("share", ["even", 0, 0.001, 0.3, 0.97])
@pytest.mark.parametrize(("prefill", "verify"), [(1, 1), (5, 256), (33, 4), (512, 16)])
def test_chunks_and_splits_change_no_token(prefill, verify, share, toys, engine_with):
    inputs, params = prompts(8), mixed_params(8)
    wanted = outputs(engine_with(), inputs, params)
    knobs = {"prefill_chunk": prefill, "verify_chunk": verify, "draft_kv_share": share}
    engine = engine_with(draft=toys.draft, k={1: 6, 4: 2, 7: 0}, **knobs)
    assert outputs(engine, inputs, params) == wanted


def test_an_empty_batch_and_k_zero(toys, engine_with):
    wanted = outputs(engine_with(), prompts(2), GREEDY)
    engine = engine_with(draft=toys.draft, k=0)
    engine.step()
    assert engine.generate([], GREEDY) == []
    got, counters = counted(engine, prompts(2), GREEDY)
    assert (got, counters.drafts, counters.catch_up_tokens) == (wanted, 0, 0)
    assert engine.scheduler.capacity.draft_weight_bytes > 0


def test_the_prefix_cache_is_hit_and_changes_nothing(toys, engine_with):
    engine, prompt = engine_with(draft=toys.draft), list(range(70))
    cold, warm = (engine.generate([prompt], GREEDY)[0] for _ in range(2))
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 64)
    assert (cold.tokens, cold.accepted_tokens) == (warm.tokens, warm.accepted_tokens)
    (follow_up,) = engine.generate([prompt + cold.tokens + [1]], GREEDY)
    assert follow_up.cached_tokens == 80
    assert [follow_up.tokens] == outputs(engine_with(), [prompt + cold.tokens + [1]], GREEDY)


def test_a_request_that_cannot_fit_the_empty_pool_is_refused(engine_with):
    engine = engine_with(**TIGHT)
    room = engine.scheduler.capacity.target_blocks * 16
    fitting = GREEDY.replace(max_tokens=room - 10, ignore_eos=True)
    assert len(outputs(engine, [[1] * 10], fitting)[0]) == room - 10
    with pytest.raises(RequestError, match=f"limit of {room}"):
        engine.generate([[1] * 11], fitting)


@pytest.mark.parametrize("verification", ["coupled", "ratio", "block"])
def test_nan_fails_only_its_own_request(verification, toys, base, engine_with, tmp_path):
    model = toy_model()
    model.model.embed_tokens.weight.data[257] = torch.nan
    inputs, params = [[1, 257, 2] * 9, *prompts(3)], GREEDY.replace(max_tokens=8)
    wanted = outputs(engine_with(), inputs[1:], params)
    config = base.replace(target=save(model, tmp_path), draft=toys.draft, verification=verification)
    engine = Engine(config)
    for _ in range(2):  # the second time, over the blocks that the NaN spoiled
        broken, *rest = engine.generate(inputs, [params.replace(temperature=1), *[params] * 3])
        assert (broken.finish_reason, broken.tokens) == ("error", [])
        assert [answer.tokens for answer in rest] == wanted
        inputs[0] = [257]


def test_knobs_change_under_running_requests_without_reloading(toys, base, engine_with):
    inputs, params = prompts(6), mixed_params(6, max_tokens=60, ignore_eos=True)
    wanted = outputs(engine_with(), inputs, params)
    engine = engine_with(draft=toys.draft)
    models = engine.library.target, engine.library.load(toys.draft)
    readers = [engine.prepare(*pair) for pair in zip(inputs, params, strict=True)]
    for reader in readers:
        engine.scheduler.add(reader.request)
    changes = [{"k": 2}, {"draft_kv_share": 0.4}, {"prefill_chunk": 4}, {"draft": "ngram"}]
    changes += [{"draft": toys.useless}, {"verify_chunk": 3}, {"max_batch": 2}, {"draft": "none"}]
    for change in changes:
        for _ in range(3):
            engine.step()
        arena = engine.arena.data_ptr()
        engine.reconfigure(engine.config.replace(**change))
        if "draft_kv_share" in change:
            assert engine.arena.data_ptr() == arena
    while engine.scheduler.busy:
        engine.step()
    assert [reader.request.output for reader in readers] == wanted
    assert models == (engine.library.target, engine.library.load(toys.draft))


def test_idle_time_maps_unused_blocks_and_leaves_cached_ones_alone(toys, base):
    engine = Engine(base.replace(draft=toys.draft, memory="64MiB"))
    engine.arena.fill_(255)
    inputs = prompts(4)
    wanted = outputs(engine, inputs, GREEDY)
    before, used = engine.arena.clone(), engine.scheduler.target_pool.ever_used
    while engine.use_idle_time():
        pass
    size, blocks = engine.library.target.footprint.block_bytes, engine.scheduler.target_pool.size
    touched = (engine.arena != before)[: blocks * size].view(blocks, size).any(1)
    assert used + 256 < blocks
    assert touched.nonzero().flatten().tolist() == list(range(used, used + 256))
    answers, counters = counted(engine, inputs, GREEDY)
    assert (answers, counters.cached_tokens > 0) == (wanted, True)


def test_a_config_that_cannot_apply_leaves_the_old_one(toys, engine_with):
    engine = engine_with(draft=toys.draft)
    before, reader = engine.config, engine.prepare([1] * 500, GREEDY)
    engine.scheduler.add(reader.request)
    engine.step()
    for change, error in [
        ({"memory": "1KiB"}, "leaves no KV block"),
        (TIGHT, "no longer fit"),
        ({"memory": "1000TiB"}, "memory"),
        ({"dtype": "bfloat16"}, "restart"),
    ]:
        with pytest.raises(UserError, match=error):
            engine.reconfigure(before.replace(**change))
        assert engine.config == before
    while engine.scheduler.busy:
        engine.step()
    assert [reader.request.output] == outputs(engine_with(), [[1] * 500], GREEDY)


@pytest.mark.parametrize("fits", [True, False])
def test_a_new_draft_loads_into_the_room_of_the_pools_and_the_old_draft(fits, toys, base):
    held = {}

    def weights(checkpoint, device):
        if checkpoint.name == toys.useless:
            gc.collect()
            held.update(arena=arena() is not None, draft=draft() is not None)
            if not fits:
                raise torch.OutOfMemoryError
        return stored_weights(checkpoint, device)

    config = base.replace(draft=toys.draft)
    engine = Engine(config, ModelLibrary(config, weights))
    wanted, reader = outputs(engine, [[1] * 40], GREEDY), engine.prepare([1] * 40, GREEDY)
    engine.scheduler.add(reader.request)
    engine.step()
    arena = weakref.ref(engine.arena.untyped_storage())
    draft = weakref.ref(engine.library.load(toys.draft))
    with nullcontext() if fits else pytest.raises(BudgetError, match="does not fit"):
        engine.reconfigure(config.replace(draft=toys.useless), keep_drafts=False)
    while engine.scheduler.busy:
        engine.step()
    assert held == {"arena": False, "draft": False}
    assert set(engine.library.loaded) == {toys.target, toys.useless if fits else toys.draft}
    assert [reader.request.output] == wanted


def test_running_out_of_device_memory_fails_the_step_and_not_the_engine(engine_with, monkeypatch):
    engine = engine_with()
    wanted = outputs(engine, prompts(2), GREEDY)

    def exhausted(hidden):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.raises(BudgetError):
        patch.setattr(engine.library.target, "logits", exhausted)
        engine.generate(prompts(2), GREEDY)
    assert outputs(engine, prompts(2), GREEDY) == wanted


def scrape(engine):
    page = generate_latest(engine.metrics.registry).decode()
    return {
        (sample.name.removeprefix("specdec_"), *list(sample.labels.values())[1:]): sample.value
        for family in text_string_to_metric_families(page)
        for sample in family.samples
        if "le" not in sample.labels and "finished_reason" not in sample.labels
    }


def test_metrics_keep_accepted_and_emitted_apart(toys, base):
    """A stop in the middle of a fully accepted run ends the answer there, within the length cap."""
    engine, other = Engine(base.replace(draft=toys.target, k=5)), Engine(base)
    params = SamplingParams(seed=3, max_tokens=7)
    (tokens,) = outputs(other, [[1, 2, 3]], params)
    (answer,) = engine.generate([[1, 2, 3]], params.replace(stop_token_ids=[tokens[3]]))
    assert (answer.tokens, answer.finish_reason, answer.output_tokens) == (tokens[:4], "stop", 4)
    seen = scrape(engine)
    assert seen["spec_decode_num_drafts_total",] == 1
    assert seen["spec_decode_num_draft_tokens_total",] == 5
    assert seen["spec_decode_num_accepted_tokens_total",] == 5
    assert seen["spec_decode_num_emitted_tokens_total",] == 3
    assert seen["spec_decode_num_accepted_tokens_per_pos_total", "4"] == 1
    assert seen["spec_decode_draft_acceptance_rate",] == seen["spec_decode_efficiency",] == 1
    assert (seen["generation_tokens_total",], seen["prompt_tokens_total",]) == (4, 3)
    assert (
        seen["time_to_first_token_seconds_count",]
        == seen["e2e_request_latency_seconds_count",]
        == 1
    )
    assert seen["step_phase_seconds_count", "verify"] == 2
    assert seen["kv_cache_usage_perc",] == seen["draft_kv_cache_usage_perc",] == 0
    assert scrape(other)["spec_decode_num_drafts_total",] == 0
