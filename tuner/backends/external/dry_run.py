"""These checks of a study on an external engine launch nothing."""

from pathlib import Path

from runtime.errors import UserError
from runtime.models.checkpoint import Checkpoint
from tuner.backends.downloads import download_line
from tuner.backends.external.setup import base_file, named_models, require_program
from tuner.config.study import Study


def check_external(study: Study, remote: bool) -> list[str]:
    if not remote:
        require_program(study)
    base, models = base_file(study), named_models(study)
    files = [Path(model) for model in models if model.lower().endswith(".gguf")]
    if missing := [str(file) for file in files if not (file.is_file() or remote)]:
        raise UserError(f"There is no file {missing[0]}. Check its spelling.")
    readable = [model for model in models if "gguf" not in model.lower()]
    return [
        download_line([Checkpoint(model) for model in readable]),
        f"Memory: whatever {study.engine.name} takes with the file below, one launch at a time.",
        f"Time: at most {study.seconds / 60:.3g} minutes and {study.engine.launches} launches.",
        f"Every launch inherits:\n{base.hide(base.text)}",
    ]
