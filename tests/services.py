"""Real servers for tests, on loopback: PostgreSQL, a Ray cluster and Prometheus."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import psycopg
import pytest

from experiments.benchmarks.servers import wait_until_up
from runtime.ports import free_port
from tests.helpers import eventually
from tuner.backends.processes import child_process
from tuner.backends.ray.cluster import isolated_environment
from tuner.storage.files import yaml_text

QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def program(name):
    debian = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    if found := shutil.which(name) or (debian and str(debian[-1])):
        return found
    if os.environ.get("CI"):
        raise FileNotFoundError(name)
    return pytest.skip(f"needs {name}")


@contextmanager
def postgres(password):
    """Yields its port. It refuses to run as root, so there it runs as its own user."""
    as_user = ["setpriv", "--reuid=postgres", "--regid=postgres", "--clear-groups"]
    as_user, port = as_user if os.geteuid() == 0 else [], free_port()
    with TemporaryDirectory() as folder:
        Path(folder, "password").write_text(password)
        Path(folder).chmod(0o777 if as_user else 0o700)
        data = ["-D", f"{folder}/data"]
        settings = ["-U", "tuner", "-A", "scram-sha-256", "--pwfile", f"{folder}/password", "-N"]
        subprocess.run(
            [*as_user, program("initdb"), *data, *settings], check=True, cwd=folder, **QUIET
        )
        address = ["-h", "127.0.0.1", "-p", str(port), "-k", "", "-F"]

        def ready():
            with suppress(psycopg.OperationalError):
                login = {"user": "tuner", "password": password, "dbname": "postgres"}
                return psycopg.connect(host="127.0.0.1", port=port, **login).close() or True

        with child_process([*as_user, program("postgres"), *data, *address], cwd=folder, **QUIET):
            eventually(ready)
            yield port


_TWO_NODES = """
import signal
from ray.cluster_utils import Cluster

cluster = Cluster()
size = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 10**8, "include_dashboard": False}
nodes = [cluster.add_node(**size) for _ in range(2)]
print(cluster.address, *(node.all_processes["raylet"][0].process.pid for node in nodes), flush=True)
signal.pause()
"""


@contextmanager
def ray_cluster():
    """Two nodes of one core. Yields the address, the environment to join with, and the raylets."""
    with TemporaryDirectory() as home:
        env = isolated_environment(Path(home)) | {"RAY_TMPDIR": home}
        options = {"env": os.environ | env, "cwd": home, "stdout": subprocess.PIPE, "text": True}
        with child_process([sys.executable, "-c", _TWO_NODES], **options) as process:
            address, *raylets = process.stdout.readline().split()
            yield address, env, [psutil.Process(int(pid)) for pid in raylets]


@contextmanager
def prometheus(target, rules, folder):
    """Yields its URL."""
    config = {
        "global": {"scrape_interval": "250ms", "evaluation_interval": "250ms"},
        "rule_files": [str(rules)],
        "scrape_configs": [{"job_name": "llm", "static_configs": [{"targets": [target]}]}],
    }
    (folder / "prometheus.yml").write_text(yaml_text(config))
    address = f"127.0.0.1:{free_port()}"
    command = [program("prometheus"), f"--web.listen-address={address}"]
    command += ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with child_process(command, cwd=folder, **QUIET) as process:
        wait_until_up(f"http://{address}/-/ready", process)
        yield f"http://{address}"
