"""A study runs in five phases: record, profile, search, confirm and export."""

from tuner.study.cache import OutOfTimeError
from tuner.study.confirm import confirm_finalists
from tuner.study.export import Conclusion, export_unmeasured, export_winner
from tuner.study.freshness import check_freshness
from tuner.study.notes import profile_notes
from tuner.study.search import search_configs
from tuner.study.setup import Setup


def run_pipeline(setup: Setup) -> Conclusion:
    """Run the study. Ctrl-C and the end of the budget keep all work, and report what is known."""
    backend, progress = setup.backend, setup.progress
    try:
        with progress.deferring_interrupts():
            speed, measurements = check_freshness(setup)
            recording = backend.record()
            profile = backend.profile(recording.answers, speed)
            progress.note(*profile_notes(setup.cache, profile, speed, measurements))
            search = search_configs(setup, profile)
            confirmation = confirm_finalists(setup, recording, profile, search, measurements)
    except OutOfTimeError:
        return export_unmeasured(setup, "budget")
    except KeyboardInterrupt:
        return export_unmeasured(setup, "interrupt")
    return export_winner(setup, search, confirmation)
