"""This module joins a Ray cluster or starts one, and places the workers on it."""

import logging
import os
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from runtime.errors import UserError
from tuner.config.engine import ClusterSettings
from tuner.measure.workers import WorkerPool

_PLACEMENT_SECONDS = 60


def isolated_environment(home: Path) -> dict[str, str]:
    """Return the environment for a Ray that serves only us and calls nothing outside.

    Even with usage reports off, a head asks the clouds' metadata services where it is, unless it
    finds a launcher's file in its home folder.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


def worker_shape(
    nodes: list[dict[str, float]], wanted: ClusterSettings, ranks: int
) -> ClusterSettings:
    """Give each worker a GPU for each rank and its share of cores, or with no GPU a node."""
    cards = [node for node in nodes if node.get("GPU", 0) >= (wanted.gpus or ranks)]
    gpus = wanted.gpus
    if gpus is None:
        gpus = ranks if cards else 0
    nodes = [node for node in (cards if gpus else nodes) if node.get("CPU")]
    each = (node["CPU"] // (node["GPU"] // gpus if gpus else 1) for node in nodes)
    cores = wanted.cores or max(int(min(each, default=1)), 1)
    room = sum(min(n["CPU"] // cores, n["GPU"] // gpus if gpus else n["CPU"]) for n in nodes)
    if not room:
        raise UserError(f"No node has {cores} cores and {gpus} GPUs for a worker; see `cluster`.")
    return ClusterSettings(cores=cores, gpus=gpus, workers=int(min(room, wanted.workers or room)))


@contextmanager
def ray_workers(
    address: str,
    wanted: ClusterSettings,
    ranks: int,
    make: Callable[[], Any],
    tick: Callable[[], None],
) -> Iterator[WorkerPool]:
    """Yield workers that `make` builds. They end with this process, however it ends."""
    with ExitStack() as stack:
        ray = _start_local(stack) if address == "local" else _join(address)
        stack.callback(ray.shutdown)
        from tuner.backends.ray.actors import Actor, RayWorkerPool

        shape = worker_shape([n["Resources"] for n in ray.nodes() if n["Alive"]], wanted, ranks)
        actor = ray.remote(num_cpus=shape.cores, num_gpus=shape.gpus)(Actor)
        actors = [actor.remote() for _ in range(shape.workers or 0)]
        asked = {each.__ray_ready__.remote(): each for each in actors}
        placed, busy = ray.wait(list(asked), num_returns=len(asked), timeout=_PLACEMENT_SECONDS)
        for each in busy:
            ray.kill(asked[each])
        if not placed:
            raise UserError(f"The Ray cluster had no room for a worker for {_PLACEMENT_SECONDS} s.")
        workers = RayWorkerPool([asked[each] for each in placed], tick)
        workers.open(shape.cores or 1, make)
        yield workers


def _start_local(stack: ExitStack) -> Any:
    home = str(Path.home())
    os.environ |= isolated_environment(Path(stack.enter_context(TemporaryDirectory())))
    try:
        return _init("local", include_dashboard=False, runtime_env={"env_vars": {"HOME": home}})
    finally:
        os.environ["HOME"] = home


def _join(address: str) -> Any:
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if address != "auto":  # Ray itself would try for minutes
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        except (OSError, OverflowError, ValueError) as error:
            raise UserError(
                f"No Ray cluster answers at {address}. Give its head's HOST:PORT, or `local`."
            ) from error
    return _init(address)


def _init(address: str, **options: Any) -> Any:
    try:
        import ray
    except ImportError as error:
        raise UserError(
            "--ray needs Ray: in specdec-tuner's folder, run pip install '.[ray]'"
        ) from error
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise UserError(f"Cannot use the Ray cluster at {address}: {error}") from error
    return ray
