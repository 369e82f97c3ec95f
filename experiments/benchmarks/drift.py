"""This serves a study that was tuned on code, and prints what `tuner watch` makes of other traffic.

python -m experiments.benchmarks.drift STUDY_DIR --code HUMANEVAL --writing MT_BENCH
"""

import argparse
import tempfile
from pathlib import Path

from experiments.benchmarks.servers import our_command, serving, stream_chats
from tuner.engines.metrics import MetricsSource
from tuner.storage.folder import StudyFolder
from tuner.watch.monitor import Monitor
from tuner.watch.polling import keep_scraping
from tuner.workload.prompts import sample_prompts

WINDOW_SECONDS, PROMPTS = 60, 20


def texts(path: Path, categories: tuple[str, ...] = ()) -> list[str]:
    """Return prompts from the sample's end, which the study did not record."""
    items = reversed(sample_prompts(path, 0).items)
    return [item.content for item in items if not categories or item.category in categories]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--code", type=Path, required=True)
    parser.add_argument("--writing", type=Path, required=True)
    options = parser.parse_args()
    traffic = {
        "code": texts(options.code),
        "writing": texts(options.writing, ("writing", "roleplay")),
    }
    with (
        tempfile.TemporaryDirectory() as scratch,
        serving(our_command(StudyFolder(options.folder).tuned), Path(scratch, "log")) as server,
    ):
        scrapes = keep_scraping(
            [MetricsSource(server.url, False, None)], Monitor(options.folder), 0, WINDOW_SECONDS
        )
        next(scrapes)
        for kind, prompts in traffic.items():
            for count, prompt in enumerate(prompts[:PROMPTS], 1):
                stream_chats(server.url, [prompt], 1, max_tokens=64)
                print(f"{kind} {count}: {next(scrapes).conclusion}", flush=True)


if __name__ == "__main__":
    main()
