from types import SimpleNamespace

import pytest

from tuner.backends.builtin.worker import BuiltinWorker
from tuner.config.study import Workload
from tuner.replay.costs import CostModel
from tuner.replay.record import Record
from tuner.replay.simulator import Simulator
from tuner.workload.corpus import build_corpus
from tuner.workload.prompts import PACKAGED, sample_prompts


@pytest.fixture(scope="session")
def worker(base, toys):
    worker = BuiltinWorker(base, [toys.draft, toys.useless], 512)
    worker.load()
    return worker


@pytest.fixture(scope="session")
def recorded(worker, toys):
    """Ten prompts on the toy models, greedy and seeded, some of which stop early."""
    workload = Workload(max_tokens=40, record=10)
    corpus = build_corpus(sample_prompts(PACKAGED, 0), workload, worker.tokenizer, 1024, 0)
    kinds = [
        {},
        {"temperature": 0.9},
        {"temperature": 1, "top_p": 0.9, "stop_token_ids": range(25)},
    ]
    prompts = corpus.recorded
    for index, prompt in enumerate(prompts):
        prompt.params = prompt.params.replace(**kinds[index % 3])
    answers = worker.answer(prompts, 16)
    assert any(answer.stopped for answer in answers)
    drafts = toys.draft, toys.useless
    guesses = {
        draft: [worker.guess(draft, *pair) for pair in zip(prompts, answers, strict=True)]
        for draft in drafts
    }
    timings = [t for draft in ("none", *drafts) for t in worker.profile(draft, prompts[1].params)]
    costs = CostModel.fit(timings, worker.padded)
    simulator = Simulator(
        Record(prompts, answers, guesses), costs, worker.footprints, worker.overlaps
    )
    return SimpleNamespace(workload=workload, prompts=prompts, simulator=simulator)
