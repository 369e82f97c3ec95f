"""A study on a real two-node Ray cluster, with its trials in a real PostgreSQL."""

import os
from contextlib import suppress

import psutil
import pytest

from runtime import UserError
from tests.helpers import eventually
from tests.services import postgres, ray_cluster
from tuner.backends.hardware import core_count
from tuner.backends.ray.cluster import worker_shape
from tuner.commands.options import RunOptions
from tuner.commands.run import run_study
from tuner.config.engine import ClusterSettings
from tuner.measure.rounds import Measurements
from tuner.report.html import write_report
from tuner.report.view import StudyView
from tuner.storage.files import yaml_text
from tuner.storage.folder import StudyFolder

PASSWORD = "tr0ub4dor"


@pytest.fixture(scope="module")
def storage():
    with postgres(PASSWORD) as port:
        yield f"postgresql://tuner:{PASSWORD}@127.0.0.1:{port}/postgres"


def write_study(folder, toys, **changes):
    study = {
        "target": toys.target,
        "memory": "16MiB",
        "budget": "20m",
        "workload": {"max_tokens": 16, "record": 4, "requests": 4, "concurrency": 2},
        "search": {"draft": toys.draft, "k": 2, "trials": 12, "finalists": 1, "rounds": 3},
    }
    (folder / "study.yaml").write_text(yaml_text(study | changes))
    return folder / "study.yaml"


def measurements_of(out):
    folder = StudyFolder(out)
    status = folder.status()
    stored = status and folder.read(f"studies/{status.study}/rounds.json", Measurements)
    return stored or Measurements()


def actors(node):
    found = []
    for process in node.children(recursive=True):
        with suppress(psutil.Error):
            if "".join(process.cmdline()).startswith("ray::Actor"):
                found.append(process)
    return found


@pytest.mark.slow
@pytest.mark.skipif(core_count() < 2, reason="needs a core for each node")
def test_losing_a_worker_and_then_the_driver_loses_no_round(toys, storage, tuner, tmp_path):
    # A percentile that so few requests cannot prove keeps it measuring for all of its rounds.
    search = {"draft": toys.draft, "k": 2, "trials": 12, "finalists": 1, "rounds": 1000}
    path = write_study(tmp_path, toys, storage=storage, search=search, slo={"e2e_p99.9": "1h"})
    out = tmp_path / "out"
    with ray_cluster() as (address, env, nodes):
        driver = tuner("run", path, "--out", out, "--ray", address, env=env)

        def once(condition):
            eventually(lambda: driver.poll() is not None or condition(measurements_of(out)), 300)
            assert driver.poll() is None, driver.communicate()[0]
            return measurements_of(out)

        try:
            early = once(
                lambda so_far: (
                    so_far.ranked_again and len({r.worker for r in so_far.rounds[2:]}) == 2
                )
            )
            (first,), (second,) = map(actors, nodes)
            assert (
                sorted(first.cpu_affinity() + second.cpu_affinity())
                == sorted(os.sched_getaffinity(0))[:2]
            )
            second.kill()
            later = once(lambda so_far: len(so_far.rounds) >= len(early.rounds) + 6)
        finally:
            driver.kill()
        said = driver.communicate()[0]
        eventually(lambda: not actors(nodes[0]))
        rounds = len(measurements_of(out).rounds) + 4
        # The second run has the machine to itself, and might fairly find it faster than the first.
        (speed,) = out.glob("cache/speed-*")
        taken = speed.read_text()
        path.write_text(path.read_text().replace("rounds: 1000", f"rounds: {rounds}"))
        resumed = tuner("run", path, "--out", out, "--ray", address, env=env)
        said += resumed.communicate(timeout=600)[0]
        assert resumed.returncode == 0, said

    final = measurements_of(out)
    assert len({each.number for each in final.rounds}) == len(final.rounds) >= rounds
    assert later.rounds[: len(early.rounds)] == early.rounds
    if speed.read_text() == taken:
        assert final.rounds[: len(later.rounds)] == later.rounds
    else:
        assert "the engine or its speed has changed" in said
    for index, finalist in enumerate(final.finalists):
        answers = 4 * sum(index in each.runs for each in final.rounds)
        assert finalist.equality.identical == (answers if finalist.speculates else 0)

    assert not (out / "study.db").exists()
    assert len(StudyView.of(out).trials) >= 12
    write_report(out, out / "report.html", with_text=True)
    files = (file.read_bytes() for file in out.rglob("*") if file.is_file())
    assert PASSWORD.encode() not in said.encode() + b"".join(files)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda url: url.replace(PASSWORD, PASSWORD + "x"), "authentication failed"),
        (lambda url: url.replace(PASSWORD, f"a@{PASSWORD}"), "written as %40"),
        (lambda url: url.replace("postgresql://", ""), "must be a URL"),
        (lambda url: f"{url}x?password={PASSWORD}", "does not exist"),
    ],
)
def test_a_bad_storage_url_is_refused_without_its_password(spoil, cause, storage, toys, tmp_path):
    with pytest.raises(UserError, match=cause) as refusal:
        run_study(write_study(tmp_path, toys, storage=spoil(storage)), tmp_path / "o", RunOptions())
    assert PASSWORD not in str(refusal.value)


def test_ray_local_runs_a_study_that_searches_the_ranks(toys, tuner, tmp_path):
    search = {"draft": "ngram", "k": 2, "tensor_parallel": [1, 2], "trials": 12, "rounds": 3}
    path = write_study(tmp_path, toys, search=search, device="cpu", cluster={"gpus": 0})
    driver = tuner("run", path, "--out", tmp_path / "out", "--ray", "local")
    said = driver.communicate(timeout=600)[0]
    assert driver.returncode == 0, said
    view = StudyView.of(tmp_path / "out")
    assert set(view.trials["tensor_parallel"]) == {"1", "2"}
    one, two = (
        view.predictor.simulator.capacity(view.predictor.base.replace(tensor_parallel=n))
        for n in (1, 2)
    )
    assert two.target_blocks // 2 == one.target_blocks
    assert "tensor_parallel" in [effect.knob for effect in view.result.knobs]


@pytest.mark.parametrize(
    ("nodes", "wanted", "ranks", "shape"),
    [
        ([{"CPU": 8}, {"CPU": 16}, {}], {}, 1, (8, 0, 3)),
        ([{"CPU": 8}], {"cores": 2, "workers": 3}, 1, (2, 0, 3)),
        ([{"CPU": 4}, *[{"CPU": 96, "GPU": 8}] * 8], {}, 2, (24, 2, 32)),
    ],
)
def test_workers_divide_the_nodes(nodes, wanted, ranks, shape):
    assert tuple(dict(worker_shape(nodes, ClusterSettings(**wanted), ranks)).values()) == shape
