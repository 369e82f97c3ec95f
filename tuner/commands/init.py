"""`tuner init` writes a commented study file."""

import json
from pathlib import Path
from string import Template

from runtime.config import locate
from runtime.errors import UserError
from runtime.models.checkpoint import Checkpoint
from runtime.proposers.draft_model import DraftModel
from runtime.proposers.registry import NO_DRAFT, proposer_for
from tuner.config.study import Study
from tuner.engines import ENGINES
from tuner.storage.files import replace_file

_STUDY = Template("""\
target: $target
engine: $engine  # where finalists are measured: builtin, vllm, sglang, llama.cpp or aphrodite

workload:
  # prompts: prompts.jsonl  # your own, as JSONL, JSON, CSV or text; else a packaged mix
  max_tokens: 64
  temperature: 0
  concurrency: 1  # or `rate: 2` (requests a second), or `trace: arrivals.csv`

search:  # one value pins a knob
  draft: $drafts
  # k: {min: 1, max: 8}

# slo: {ttft_p95: 2s, tpot_p95: 150ms}
# objective: throughput  # or goodput, or latency
# budget: $budget
""")


def init_study(target: str, drafts: list[str], engine: str, output: Path) -> None:
    if output.exists():
        raise UserError(f"{output} exists already. Choose another --output.")
    given = {"target": locate(target, Path()), "engine": engine}
    named = [locate(name, Path()) for name in drafts]
    study = Study.parse(given | {"search": {"draft": ["ngram", *named] if named else []}}, "init")
    adapter = ENGINES.get(study.engine.name)
    usable = [
        name
        for name in study.drafts
        if name in study.draft_models
        or not (adapter and adapter.lacks(study.base_config.replace(draft=name)))
    ]
    if not (adapter and adapter.needs_gguf):  # Only the engine itself can read and check those.
        models = [name for name in usable if proposer_for(name).kind == DraftModel.kind]
        _check_tokenizers(Checkpoint(study.target), list(map(Checkpoint, models)))
    if not study.draft_models:
        print("No small model of this family is known; add one with --draft.")
    # JSON is YAML, and keeps any name text.
    text = _STUDY.substitute(
        target=json.dumps(study.target),
        engine=study.engine.name,
        drafts=json.dumps([NO_DRAFT, *usable]),
        budget=f"{study.seconds / 60:g}m",
    )
    replace_file(output, text.encode())
    print(f"Wrote {output}. Next: tuner run {output} --dry-run")


def _check_tokenizers(target: Checkpoint, drafts: list[Checkpoint]) -> None:
    from runtime.models.tokenizer import Tokenizer  # slow, so a wrong name is refused first

    tokenizer = Tokenizer(target)
    for draft in drafts:
        tokenizer.require_same(Tokenizer(draft))
        print(f"{draft.name} shares the target's tokenizer.")
