"""The history keeps a line on disk for each scrape, and never grows past a fixed size."""

from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from runtime.errors import UserError
from tuner.storage.files import replace_file
from tuner.watch.signals import Signals

FILE = "watch.jsonl"
MAX_BYTES = 16 * 2**20  # about three days at the usual interval


def append(path: Path, signals: Signals) -> None:
    try:
        # The break comes first, so that a line cut short by a crash spoils no other.
        with path.open("a") as file:
            file.write(f"\n{signals.model_dump_json(exclude_defaults=True)}")
        if path.stat().st_size > MAX_BYTES:
            replace_file(path, path.read_bytes()[-MAX_BYTES // 2 :].partition(b"\n")[2])
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error


def read(path: Path, most: int) -> list[Signals]:
    """Return about `most` scrapes at most. They are spread evenly, and include the latest."""
    lines = path.read_bytes().splitlines() if path.is_file() else []
    scrapes = []
    for line in lines[: -2 : len(lines) // most + 1] + lines[-2:]:
        with suppress(ValidationError):
            scrapes.append(Signals.model_validate_json(line))
    return scrapes
