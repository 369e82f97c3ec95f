import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from experiments.toy_models import first_layer, save, toy_model
from runtime import Engine, EngineConfig

ROOT = Path(__file__).parent.parent

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def toys(tmp_path_factory):
    """A target, a draft that is often right and one that never is."""
    folder = tmp_path_factory.mktemp("models")
    target = toy_model()
    return SimpleNamespace(
        target=save(target, folder / "target"),
        draft=save(first_layer(target), folder / "draft"),
        useless=save(toy_model(seed=1, num_hidden_layers=1), folder / "useless"),
    )


@pytest.fixture(scope="session")
def base(toys):
    return EngineConfig(target=toys.target, dtype="float32", memory="16MiB")


@pytest.fixture(scope="session")
def _shared_engine(base):
    engine = Engine(base)
    engine.scheduler.on_step.append(lambda *_: check_pools(engine.scheduler))
    return engine


def check_pools(scheduler):
    scheduler.target_pool.check([request.target for request in scheduler.running])
    scheduler.draft_pool.check([request.draft for request in scheduler.running])


@pytest.fixture
def engine_with(_shared_engine, base):
    """The one loaded engine under a changed config, with its pools audited after every step."""

    def configured(**changes):
        _shared_engine.abort_all()
        _shared_engine.reconfigure(base.replace(**changes))
        _shared_engine.scheduler.reset()
        return _shared_engine

    yield configured
    scheduler = _shared_engine.scheduler
    assert scheduler.busy or scheduler.target_pool.used == scheduler.draft_pool.used == 0


@pytest.fixture(scope="session")
def tuner(base):
    """Start the real command."""
    Engine(base)  # This compiles the kernels, which would outlast a test's wait for the command.

    def start(*arguments, **options):
        command = [sys.executable, "-m", "tuner", *map(str, arguments)]
        env = {**os.environ, "PYTHONPATH": str(ROOT), "COLUMNS": "200", **options.pop("env", {})}
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, env=env, text=True, **(streams | options))

    return start
