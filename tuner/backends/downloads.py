"""A dry run says how much a study would download, and whether the disk has room."""

import shutil

from huggingface_hub import constants

from runtime.errors import UserError
from runtime.models.checkpoint import Checkpoint
from runtime.units import round_size


def download_line(checkpoints: list[Checkpoint]) -> str:
    if not (needed := sum(checkpoint.missing_bytes() for checkpoint in checkpoints)):
        return "Download: nothing."
    if needed > (free := shutil.disk_usage(constants.HF_HUB_CACHE).free):
        raise UserError(
            f"The models need {round_size(needed)} of disk and {round_size(free)} is free. Make "
            "room, or set HF_HOME to a larger disk."
        )
    return f"Download: {round_size(needed)}."
