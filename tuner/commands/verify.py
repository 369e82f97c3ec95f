"""`tuner verify` checks that a config's speculation changes no answer."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from runtime.config import EngineConfig
from runtime.counters import Counters
from runtime.errors import UserError
from tuner.config.study import Workload
from tuner.storage.result import Equality
from tuner.workload.corpus import Prompt, build_corpus
from tuner.workload.prompts import PACKAGED, sample_prompts
from tuner.workload.windows import Job, Window

if TYPE_CHECKING:
    from tuner.backends.builtin.worker import BuiltinWorker

_SEEDED_TEMPERATURE = 0.8


def verify_config(
    path: Path,
    prompts: Path | None,
    count: int,
    max_tokens: int,
    min_acceptance: float,
    as_json: bool,
) -> int:
    config = EngineConfig.load(path).require_faithful(path)
    sample = sample_prompts(prompts or PACKAGED, seed=0)

    from tuner.backends.builtin.worker import BuiltinWorker

    worker = BuiltinWorker(config, [config.draft], config.prefill_chunk).load()
    context = worker.context(config.verify_chunk)
    corpus = build_corpus(sample, Workload(max_tokens=max_tokens), worker.tokenizer, context, 0)
    chosen = list({tuple(p.tokens): p for p in corpus.recorded + corpus.unseen}.values())[:count]
    modes, drafted, accepted = {}, 0, 0
    for mode in ("greedy", "seeded") if config.verification == "coupled" else ("greedy",):
        modes[mode], counters = _compare(worker, chosen, seeded=mode == "seeded")
        drafted, accepted = drafted + counters.draft_tokens, accepted + counters.accepted_tokens

    rate = accepted / max(drafted, 1)
    faults = sum(equality.faults for equality in modes.values())
    passed = not faults and rate >= min_acceptance
    if as_json:
        report = {mode: equality.model_dump() for mode, equality in modes.items()}
        totals = {
            "passed": passed,
            "faults": faults,
            "acceptance_rate": rate,
            "draft_tokens": drafted,
        }
        print(json.dumps(totals | report, indent=2))
    else:
        print(
            "\n".join(line for mode, equality in modes.items() for line in _lines(mode, equality))
        )
        floor = f", below the floor of {min_acceptance}" if rate < min_acceptance else ""
        print(f"Accepted {accepted} of {drafted} draft tokens: a rate of {rate:.3f}{floor}.")
        print("Passed." if passed else "FAILED.")
    return 0 if passed else 1


def _compare(
    worker: "BuiltinWorker", prompts: list[Prompt], seeded: bool
) -> tuple[Equality, Counters]:
    config, count, jobs = worker.base, len(prompts), []
    for index, prompt in enumerate(prompts):
        temperature = (prompt.params.temperature or _SEEDED_TEMPERATURE) if seeded else 0
        params = prompt.params.replace(temperature=temperature)
        jobs.append(Job(index, prompt.tokens, params, 0, None))
    # The largest batch at which the config still speculates.
    batch = max((size for size in range(1, count + 1) if config.k_at(size)), default=count)
    plain = worker.measure(config.without_draft(), Window(jobs, count, []))
    speculated = worker.measure(config, Window(jobs, batch, []))
    if failed := max(plain.failed, speculated.failed):
        raise UserError(f"{failed} of the {count} requests failed or did not fit `memory`.")
    equality = Equality()
    for job, *pair in zip(jobs, plain.outputs, speculated.outputs, strict=True):
        equality.add(worker.compare(job, *pair))
    return equality, speculated.counters


def _lines(mode: str, equality: Equality) -> list[str]:
    lines = [f"{mode.capitalize()}: {equality.identical} of {equality.compared} answers identical."]
    for difference in equality.differences:
        margin = "one answer just ends"
        if difference.margin is not None:
            margin = f"margin {difference.margin:.3g}, where rounding is {difference.tolerance:.3g}"
        kind = "FAULT" if difference.fault else "Near-tie"
        lines.append(f"  {kind} at token {difference.position}: {margin}.")
    return lines
