"""`tuner init`."""

import json
from pathlib import Path
from string import Template

from runtime.config import is_model, locate, split_draft
from runtime.errors import UserError
from runtime.models.checkpoint import Checkpoint
from tuner.spec import Study
from tuner.store import replace_file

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
    usable = [name for name in study.drafts if name != "suffix" or not study.engine.outside]
    if study.engine.name != "llama.cpp":  # which checks its own files, as only it can read them
        models = [name for name in usable if split_draft(name)[0] == "model"]
        _check_tokenizers(Checkpoint(study.target), list(map(Checkpoint, models)))
    if not any(map(is_model, usable)):
        print("No small model of this family is known; add one with --draft.")
    # JSON is YAML, and keeps any name text.
    text = _STUDY.substitute(
        target=json.dumps(study.target),
        engine=study.engine.name,
        drafts=json.dumps(["none", *usable]),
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
