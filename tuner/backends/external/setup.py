"""This module finds the file that every launch inherits, and the knobs that can be searched."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

from huggingface_hub import errors, hf_hub_download

from runtime.config import EngineConfig, locate
from runtime.errors import UserError
from runtime.limits import MAX_CHUNK
from runtime.proposers.draft_model import DraftModel
from runtime.proposers.registry import NO_DRAFT, proposer_for
from tuner.config.study import SearchSettings, Study
from tuner.engines import LAUNCHABLE
from tuner.engines.adapter import Export, Launchable, Options, ServerInfo
from tuner.engines.command_line import Variable
from tuner.engines.files import BaseFile, put

_USUAL_KS = tuple(range(1, 9))


def base_file(study: Study) -> BaseFile:
    """Return the study's base file, or refuse whatever is seen to be wrong without a launch."""
    settings, adapter = study.engine, LAUNCHABLE[study.engine.name]
    base = BaseFile(adapter.name, "")
    configs = {name: _model_config(name, base) for name in (study.target, *study.drafts)}
    sizes = {name: config.get("vocab_size") for name, config in configs.items()}
    base.other_vocabularies = [
        name
        for name, size in sizes.items()
        if proposer_for(name).kind == DraftModel.kind
        and size
        and sizes[study.target] not in (size, None)
    ]
    try:
        options = _users(study, adapter, base) if settings.base else _ours(study, adapter, base)
        put(adapter, options, {name: values[0] for name, values in settings.flags.items()})
        base.text = adapter.write(options)
        adapter.drafting(base.options())
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{settings.base or '`engine.flags`'}: {error}.") from error
    for draft in study.drafts:
        config = study.base_config.replace(draft=draft)
        if not adapter.lacks(config):
            _require_named(adapter, adapter.speculation(base.export(config), {}), "for each model")
    return base


def _require_named(adapter: Launchable, options: Options, where: str) -> None:
    if any(isinstance(value, Variable) for value in options.values()):
        raise UserError(f"{adapter.name} reads GGUF files; name one {where}.")


def require_program(study: Study) -> None:
    program = (study.engine.command or [LAUNCHABLE[study.engine.name].program])[0]
    if not shutil.which(program):
        raise UserError(f"There is no program `{program}`. Install it, or set `engine.command`.")


def _ours(study: Study, adapter: Launchable, base: BaseFile) -> Options:
    max_batch = study.max_batch if study.max_batch != EngineConfig(target="-").max_batch else None
    if adapter.max_batch and not max_batch:
        max_batch = max(adapter.max_batch, *study.workload.concurrency, 1)
    options = adapter.deployment(Export(study.base_config, base.revisions), max_batch)
    _require_named(adapter, options, "as the `target`")
    return options


def _users(study: Study, adapter: Launchable, base: BaseFile) -> Options:
    path = Path(study.engine.base or "")
    base.text = adapter.read(path)
    options, given = adapter.parse(base.text), base.options()
    named = next((given[key] for key in adapter.target_keys if key in given), None)
    if named is None:  # it was on the command line
        ours = _ours(study, adapter, base)
        put(adapter, options, {key: ours[key] for key in adapter.target_keys if key in ours})
    elif study.target not in (named, locate(str(named), path.parent)):
        raise ValueError(f"it serves {named}, so make that the study's `target`")
    base.revisions.pop(study.target, None)  # the file decides which revision runs
    base.revisions |= {study.target: str(given["revision"])} if "revision" in given else {}
    return options


def _model_config(name: str, base: BaseFile) -> Options:
    """Return a model's config, and note its revision in `base`.

    Engines take sources that we cannot read, so the config may be empty.
    """
    model = proposer_for(name).model
    failures = OSError, ValueError, errors.HTTPError, errors.EntryNotFoundError
    with suppress(*failures):
        path = Path(model) / "config.json"
        if model and not Path(model).is_absolute():
            path = Path(hf_hub_download(model, path.name))
            base.revisions[model] = path.parent.name
        return json.loads(path.read_bytes()) if model else {}
    return {}


def named_models(study: Study) -> list[str]:
    """Return the target, and each draft's checkpoint."""
    return [model for name in (study.target, *study.drafts) if (model := proposer_for(name).model)]


def local_files(study: Study) -> list[tuple[str, int, int]]:
    """Return the name, size and time of each file of the models that are on this disk."""
    models = map(Path, named_models(study))
    local = [model for model in models if model.is_absolute() and model.exists()]
    paths = (path for model in local for path in (model.iterdir() if model.is_dir() else [model]))
    return sorted((str(p), p.stat().st_size, p.stat().st_mtime_ns) for p in paths if p.is_file())


def restrict_search(study: Study, base: BaseFile, server: ServerInfo) -> tuple[Study, list[str]]:
    """Return `study` with only what its engine can do, and notes on what was left out."""
    adapter, search, usual = base.adapter, study.search, SearchSettings()
    own_draft, own_k = base.drafting

    def lacks(draft: str, k: object = 1) -> list[str]:
        config = study.base_config.replace(draft=draft, k=k)
        return adapter.lacks(config, base.export(config).same_vocabulary)

    ks = _USUAL_KS if search.k == usual.k else search.k
    left_out = [what for draft in search.draft for what in lacks(draft)]
    left_out += [what for k in ks for what in lacks("ngram", k)]
    ours_alone = ("verify_chunk", "draft_kv_share", "verification", "tree_depth", "copy_from")
    left_out += [f"`{key}`" for key in ours_alone if getattr(search, key) != getattr(usual, key)]
    if study.memory:
        left_out.append("`memory`")
    if search.tensor_parallel:
        left_out.append("`search.tensor_parallel` (search its own flag)")
    ks = tuple(k for k in ks if not lacks("ngram", k)) or _USUAL_KS
    if proposer_for(own_draft).speculates and own_k not in ks:
        ks = (*ks, own_k)
    chunks = search.prefill_chunk
    if chunks == usual.prefill_chunk:  # a smaller step could not hold all of its requests
        chunks = (server.chunk, *(size for size in chunks if size > 2 * server.max_batch))
    search = usual.replace(
        **search.model_dump(include={"trials", "finalists", "rounds"}),
        draft=[NO_DRAFT, *(name for name in study.drafts if not lacks(name)), own_draft],
        k=ks,
        prefill_chunk=[min(size, MAX_CHUNK) for size in chunks],
        verify_chunk=study.base_config.verify_chunk,
        draft_kv_share="even",
        tree_depth=0,
        copy_from=0,
        schedules=search.schedules and adapter.schedules,
    )
    notes = [f"Left out, as {adapter.name} lacks them: {', '.join(dict.fromkeys(left_out))}."]
    return study.replace(search=search), notes if left_out else []
