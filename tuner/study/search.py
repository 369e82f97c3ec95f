"""In the search phase, Optuna proposes configs and replay scores them."""

from tuner.backends.protocol import Profile
from tuner.replay.simulator import Simulator
from tuner.search.optimizer import Search
from tuner.search.predictions import overload_notes
from tuner.search.predictor import Predictor, predictor_file
from tuner.search.space import Space
from tuner.storage.database import remember
from tuner.study.setup import Setup

SEARCH_SHARE = 0.25  # The search takes at most this share of the budget.


def search_configs(setup: Setup, profile: Profile) -> Search:
    study, backend, progress = setup.study, setup.backend, setup.progress
    predictor, base = store_predictor(setup, profile.simulator()), backend.info.base
    sampled = any(prompt.params.temperature for prompt in backend.corpus.recorded)
    space = Space(study, base, study.workload.largest_batch(base.max_batch), sampled)
    progress.note(*overload_notes(predictor))
    progress.start("search", "Searching by replay", study.search.trials)
    search = Search(setup.folder, setup.name, space, predictor, setup.database)
    remember(setup.folder, setup.name, setup.database, progress.status.source)
    progress.advance(len(search.tried))
    search.run(study.search.trials, setup.budget.deadline(SEARCH_SHARE), progress.advance)
    return search


def store_predictor(setup: Setup, simulator: Simulator) -> Predictor:
    """Return the study's predictor, and keep it in the folder for the dashboard and exports."""
    backend = setup.backend
    predictor = Predictor(setup.study, backend.info.base, backend.corpus.context, simulator)
    setup.folder.write(predictor_file(setup.name), Predictor, predictor)
    return predictor
