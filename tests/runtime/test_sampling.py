from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

from experiments.toy_models import END, toy_model
from runtime import SamplingParams
from runtime.execution import drafter
from runtime.kernels import noise
from runtime.sampling import methods
from tests.helpers import GREEDY, counted, mixed_params, outputs, prompts

PROMPT = [10, 20, 30]
# Three tokens, made near equals, so that the target and the useless draft overlap but differ.
FEW = SamplingParams(
    max_tokens=4, temperature=4, top_k=3, logit_bias={40: 100, 41: 100, 42: 100}, ignore_eos=True
)


@pytest.fixture(scope="module")
def oracle():
    model = toy_model()

    @torch.no_grad()
    def logits(tokens):
        return model(torch.tensor([tokens])).logits[0, -1]

    return logits


@pytest.fixture(scope="module")
def exact(oracle):
    """The target's probability of each whole answer."""
    answers = {(): 1.0}
    for _ in range(FEW.max_tokens):
        answers = {
            (*answer, 40 + index): chance * float(p)
            for answer, chance in answers.items()
            for index, p in enumerate((oracle([*PROMPT, *answer])[40:43].double() / 4).softmax(0))
        }
    return answers


def fit(engine, exact, samples=4000):
    params = [FEW.model_copy(update={"seed": seed}) for seed in range(samples)]
    answers, counters = counted(engine, [PROMPT] * samples, params)
    assert counters.accepted_tokens / counters.draft_tokens > 0.15
    seen = Counter(map(tuple, answers))
    common = [answer for answer, chance in exact.items() if chance * samples >= 5]
    observed = [seen[answer] for answer in common]
    expected = [exact[answer] * samples for answer in common]
    rest = samples - sum(observed), samples - sum(expected)
    return chisquare([*observed, rest[0]], [*expected, rest[1]]).pvalue


@pytest.mark.parametrize("method", ["coupled", "ratio", "block"])
def test_each_method_keeps_the_targets_distribution(method, toys, engine_with, exact):
    assert fit(engine_with(draft=toys.useless, k=2, verification=method), exact) > 0.001


def accept_the_first(keeps, k):
    return leading_run(keeps | (torch.arange(keeps.shape[1], device=k.device) == 0), k)


leading_run, ratio_test = methods.leading_run, methods.ratio_test
BIASES = {
    "coupled accepts too much": ("coupled", methods, "leading_run", accept_the_first),
    "ratio is lenient": ("ratio", methods, "ratio_test", lambda r, u, k: ratio_test(r + 0.4, u, k)),
    "block reuses the draft's noise": ("block", drafter, "fork", lambda seeds, *_: seeds),
    "block forgets its weights": ("block", methods, "block_log_weights", torch.zeros_like),
}


@pytest.mark.parametrize("bias", BIASES)
def test_the_same_test_fails_a_biased_method(bias, toys, engine_with, exact, monkeypatch):
    method, *patch = BIASES[bias]
    monkeypatch.setattr(*patch)
    assert fit(engine_with(draft=toys.useless, k=2, verification=method), exact) < 1e-6


def test_block_verification_accepts_more_than_ratio_and_ratio_than_coupled(toys, engine_with):
    rates = []
    for method in ("coupled", "ratio", "block"):
        engine = engine_with(draft=toys.useless, k=6, verification=method)
        params = [FEW.replace(seed=seed, max_tokens=60) for seed in range(100)]
        _, counters = counted(engine, prompts(100, longest=3), params)
        rates.append(counters.accepted_tokens / counters.draft_tokens)
    assert rates == sorted(rates)


def test_synthetic_acceptance_follows_its_rates(toys, engine_with):
    rates = [0.9, 0.5, 0.1]
    engine = engine_with(
        draft=toys.useless, k=3, verification="synthetic", synthetic_acceptance=rates
    )
    _, counters = counted(engine, prompts(60), mixed_params(60, max_tokens=80, ignore_eos=True))
    pairs = zip(counters.accepted_per_position, counters.drafted_per_position, strict=True)
    assert [accepted / drafted for accepted, drafted in pairs] == pytest.approx(rates, abs=0.04)


def test_noise_is_gumbel_and_unrelated_across_seeds_positions_and_tokens():
    index = torch.arange(4000)
    for seeds, positions in ((index, index * 0), (index * 0, index)):
        values = noise.gumbel(seeds, positions, 50)
        assert (float(values.mean()), float(values.std())) == pytest.approx(
            (0.577, 1.283), abs=0.01
        )
        assert (torch.corrcoef(values.T) - torch.eye(50)).abs().max() < 0.07
        assert torch.corrcoef(torch.stack([values[1:].ravel(), values[:-1].ravel()]))[0, 1] < 0.01


PARAMETERS = [
    {"temperature": 0},
    {"temperature": 1.7},
    {"top_k": 3},
    {"top_p": 0.6},
    {"min_p": 0.2},
    {"presence_penalty": 2},
    {"frequency_penalty": -1.5},
    {"repetition_penalty": 3},
    {"logit_bias": {7: 6, 9: 5}},
    {"stop": ["a", "e", "i", "o", "u", "s", "t", "0", "1"]},
    {"stop_token_ids": list(range(60))},
    {"logit_bias": {END: 100}, "min_tokens": 9},
    {"logit_bias": {END: 7}, "ignore_eos": True},
    {"max_tokens": 2},
]


@pytest.mark.parametrize("draft", ["draft", "target", "ngram"])
def test_each_parameter_acts_alike_with_speculation_and_in_any_company(draft, toys, engine_with):
    prompt = [3, 4, 5] * 6
    plain = SamplingParams(seed=5, max_tokens=80, logprobs=2, logprobs_mode="processed_logprobs")
    params = [plain] + [plain.replace(**change) for change in PARAMETERS]
    alone = [engine_with().generate([prompt], each)[0] for each in params]
    assert len({tuple(answer.tokens) for answer in alone}) == len(params)  # each has an effect
    engine = engine_with(draft=getattr(toys, draft, draft), k=5, verify_chunk=13)
    for got, wanted in zip(engine.generate([prompt] * len(params), params), alone, strict=True):
        assert (got.tokens, got.text) == (wanted.tokens, wanted.text)
        assert got.finish_reason == wanted.finish_reason
        scores = [[report.score for report in answer.reports] for answer in (got, wanted)]
        assert scores[0] == pytest.approx(scores[1], abs=1e-4)
        assert draft != "target" or got.accepted_tokens == got.draft_tokens


@pytest.mark.parametrize("method", ["ratio", "block"])
def test_greedy_requests_are_exact_beside_sampled_ones(method, toys, engine_with):
    inputs, params = prompts(12), mixed_params(12, repetition_penalty=1.3)
    wanted = outputs(engine_with(), inputs, params)
    engine = engine_with(draft=toys.draft, verification=method)
    got = outputs(engine, inputs, params)
    assert got[::4] == wanted[::4]
    engine.scheduler.reset()
    assert got == outputs(engine, inputs, params)  # a seed still repeats


def test_min_tokens_holds_back_the_end(engine_with):
    params = GREEDY.replace(logit_bias={END: 100}, min_tokens=5)
    (tokens,) = outputs(engine_with(), [PROMPT], params)
    assert (len(tokens), tokens.index(END)) == (6, 5)


@pytest.mark.parametrize("stage", ["raw", "processed"])
@pytest.mark.parametrize("scale", ["logits", "logprobs"])
def test_reports_hold_the_right_values(stage, scale, toys, engine_with, oracle):
    asked = {"logprobs": 4, "logprobs_mode": f"{stage}_{scale}", "sampling_mask": True}
    penalties = {"repetition_penalty": 1.5, "frequency_penalty": 0.4, "presence_penalty": 0.3}
    filters = {"temperature": 2, "min_p": 0.05, "top_k": 12, "top_p": 0.8, "logit_bias": {10: 9}}
    params = SamplingParams(seed=2, max_tokens=14, ignore_eos=True, **filters, **penalties, **asked)
    (answer,) = engine_with(draft=toys.draft).generate([PROMPT], params)
    assert [report.token for report in answer.reports] == answer.tokens
    for index, report in enumerate(answer.reports):
        emitted = answer.tokens[:index]
        raw = oracle(PROMPT + emitted)
        logits = raw.clone()
        logits[10] += 9
        for token in {*PROMPT, *emitted}:
            logits[token] *= 1 / 1.5 if logits[token] > 0 else 1.5
            logits[token] -= 0.4 * emitted.count(token) + 0.3 * (token in emitted)
        probs, ids = (logits / 2).softmax(0).topk(12)
        probs = probs[probs >= 0.05 * probs[0]]
        mask = ids[: int((probs.cumsum(0) < 0.8 * probs.sum()).sum()) + 1]
        processed = torch.full_like(raw, -torch.inf).index_copy(0, mask, logits[mask] / 2)
        scores = raw if stage == "raw" else processed
        scores = scores.log_softmax(0) if scale == "logprobs" else scores
        assert report.mask == sorted(mask.tolist())
        assert report.score == pytest.approx(float(scores[report.token]), abs=1e-4)
        assert report.rank == (scores > scores[report.token]).sum() + 1
        assert [s for _, s in report.top] == pytest.approx(scores.topk(4).values.tolist(), abs=1e-4)


@pytest.mark.parametrize("method", ["coupled", "ratio", "block"])
def test_verify_chunk_and_asking_for_reports_change_nothing(method, toys, engine_with):
    inputs, state = prompts(7), torch.get_rng_state()
    params = mixed_params(7, top_k=9, logprobs=3, sampling_mask=True)
    runs = [
        engine_with(draft=toys.draft, verification=method, verify_chunk=chunk).generate(
            inputs, params
        )
        for chunk in (1, 11, 256)
    ]
    if not torch.cuda.is_available():  # the CPU's logits are the same bits in any chunk
        assert runs[0] == runs[1] == runs[2]
    unasked = outputs(
        engine_with(draft=toys.draft, verification=method), inputs, mixed_params(7, top_k=9)
    )
    assert all([answer.tokens for answer in run] == unasked for run in runs)
    assert torch.equal(torch.get_rng_state(), state)


def test_requests_without_a_seed_differ(engine_with):
    first, second = outputs(
        engine_with(), [PROMPT] * 2, SamplingParams(max_tokens=30, temperature=3)
    )
    assert first != second
