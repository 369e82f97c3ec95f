"""The scheduler against an executor that checks what it is given, with no model."""

import random
import subprocess
import sys
import time

from hypothesis import given
from hypothesis import strategies as st

from runtime import EngineConfig, SamplingParams
from runtime.budget import Capacity, Footprint, divide_memory
from runtime.errors import BudgetError
from runtime.proposers.adaptive import PassCosts
from runtime.request import Request
from runtime.scheduler import Scheduler
from runtime.step import StepOutput, padded_rows, verify_chunks
from tests.conftest import ROOT, check_pools

COSTS = PassCosts(lambda rows: max(rows, 12), lambda rows: 0.1 * max(rows, 3))


class CheckingExecutor:
    """Stores, in place of KV, the whole prefix that each slot was computed from."""

    def __init__(self, rng, chunk):
        self.rng, self.chunk, self.slots, self.kv = rng, chunk, {}, ({}, {})
        self.steps = []

    def read(self, pool, block_table, tokens, first, stop):
        for position in range(stop):
            kv_slot = block_table.blocks[position // 16], position % 16
            if position >= first:
                self.kv[pool][kv_slot] = hash(tuple(tokens[: position + 1]))
            assert self.kv[pool][kv_slot] == hash(tuple(tokens[: position + 1]))

    def launch(self, step):
        catch_up = sum(max(w.draft_rows - 2 * bool(w.k), 0) for w in step)
        assert sum(scheduled.rows + scheduled.k for scheduled in step) + catch_up <= self.chunk
        self.steps.append(step)
        picked = []
        for scheduled in step:
            request = scheduled.request
            if self.slots.get(request.slot, (None,))[0] != (request, scheduled.epoch):
                self.slots[request.slot] = (request, scheduled.epoch), list(request.tokens)
            tokens = self.slots[request.slot][1]
            length, accepted = len(tokens), self.rng.randint(0, scheduled.k)
            truth = [position % 7 for position in range(length, length + accepted + 1)]
            drafted = tokens + truth[:-1] + [99] * (scheduled.k - accepted)
            if scheduled.draft_rows:
                first = length - scheduled.draft_uncomputed
                stop = first + scheduled.draft_rows + max(scheduled.depth - 1, 0)
                self.read(1, request.draft, drafted, first, stop)
            first = length - scheduled.uncomputed
            self.read(0, request.target, drafted, first, first + scheduled.rows + scheduled.k)
            if scheduled.rows == scheduled.uncomputed:
                tokens += truth
                picked.append(truth)
        return lambda: StepOutput(picked, (0, 0, 0), 1, {})

    def lookup(self, request, k):
        return self.rng.randint(0, 5), [0] * k


def scheduler_for(rng, target_blocks, draft_blocks, overlap=False, **knobs):
    config = EngineConfig(target="t", **{"draft": "d", **knobs})
    capacity = Capacity(0, 0, 0, target_blocks, draft_blocks, target_blocks * 16, 90)
    return Scheduler(
        config, capacity, time, CheckingExecutor(rng, config.prefill_chunk), overlap, COSTS
    )


@given(
    seed=st.integers(0, 2**32),
    blocks=st.tuples(st.integers(7, 30), st.integers(0, 30)),
    draft=st.sampled_from(["d", "d", "d", "ngram", "suffix", "none"]),
    k=st.sampled_from([0, 1, 3, 8, {1: 5, 3: 0, 5: 2}, "auto"]),
    copy_from=st.sampled_from([0, 0, 4]),
    chunk=st.sampled_from([1, 3, 10, 40, 512]),
    max_batch=st.sampled_from([2, 16]),
    overlap=st.booleans(),
)
def test_every_step_reads_the_right_kv_and_no_block_leaks(
    seed, blocks, draft, k, copy_from, chunk, max_batch, overlap
):
    rng = random.Random(seed)
    knobs = {
        "draft": draft,
        "k": k,
        "prefill_chunk": chunk,
        "max_batch": max_batch,
        "copy_from": copy_from,
    }
    scheduler, requests = scheduler_for(rng, *blocks, overlap, **knobs), []
    while len(requests) < 14 or scheduler.busy:
        if len(requests) < 14 and rng.random() < 0.4:
            prompt = [rng.randrange(2)] * rng.randint(0, 50) + [rng.randrange(9)]
            params = SamplingParams(max_tokens=rng.randint(1, 60))
            requests.append(Request(prompt, params, frozenset(rng.choice([[], [], [3]]))))
            scheduler.add(requests[-1])
        if requests and rng.random() < 0.01:
            scheduler.abort(rng.choice(requests))
        scheduler.step()
        check_pools(scheduler)
    assert scheduler.target_pool.used == scheduler.draft_pool.used == 0
    for request in requests:
        start = len(request.prompt)
        assert request.output == [position % 7 for position in range(start, len(request.tokens))]
        if request.finish_reason == "length":
            assert len(request.output) == request.params.max_tokens
        assert not request.stop_ids & set(request.output[:-1])


def test_k_shrinks_to_fit_the_chunk_and_prefill_keeps_half():
    scheduler = scheduler_for(random.Random(0), 99, 99, draft="d", k=8, prefill_chunk=24)
    for token in range(4):
        scheduler.add(Request([token], SamplingParams(max_tokens=80)))
    scheduler.step()
    scheduler.step()
    assert [scheduled.k for scheduled in scheduler.executor.steps[-1]] == [5] * 4
    scheduler.add(Request([9] * 100, SamplingParams(max_tokens=1)))
    scheduler.step()
    assert [(w.rows, w.k) for w in scheduler.executor.steps[-1]] == [(1, 2)] * 4 + [(12, 0)]


def test_a_full_draft_pool_never_preempts():
    scheduler = scheduler_for(random.Random(0), 99, 2)
    for token in range(4):
        scheduler.add(Request([token] * 5, SamplingParams(max_tokens=20)))
    while scheduler.busy:
        scheduler.step()
    counters = scheduler.counters
    assert (counters.preemptions, counters.draft_waits > 0, counters.drafts > 0) == (0, True, True)


def test_requests_are_packed_whole_and_an_oversized_one_goes_alone():
    assert verify_chunks([2, 0, 6, 1], 5) == [(0, 2, 4), (2, 3, 7), (3, 4, 2)]


@given(st.integers(0, 10**5))
def test_padding_wastes_under_a_quarter_or_three_rows(count):
    assert count <= padded_rows(count) == padded_rows(padded_rows(count)) <= count * 1.25 + 3


@given(
    memory=st.integers(1, 10**8),
    share=st.one_of(st.just("even"), st.floats(0, 0.999)),
    verify_chunk=st.integers(1, 512),
    block_bytes=st.tuples(st.integers(1, 10**5), st.integers(1, 10**5)),
)
def test_no_split_exceeds_the_budget(memory, share, verify_chunk, block_bytes):
    config = EngineConfig(
        target="t", draft="d", memory=memory, draft_kv_share=share, verify_chunk=verify_chunk
    )
    target, draft = (Footprint(5000, size, 100, 2048) for size in block_bytes)
    try:
        capacity = divide_memory(config, target, draft)
    except BudgetError:
        return
    kv = capacity.target_blocks * target.block_bytes + capacity.draft_blocks * draft.block_bytes
    assert kv + 5000 + capacity.workspace_bytes <= memory
    assert capacity.workspace_bytes >= verify_chunk * 100 * 4
    if share == "even":
        even = capacity.kv_bytes // sum(block_bytes)
        assert capacity.target_blocks == capacity.draft_blocks == even


def test_what_replay_needs_imports_no_torch():
    code = (
        "import sys, runtime.scheduler, runtime.proposers.lookup; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
