"""This module describes the machine's processors, as far as that can be done without torch."""

import os
import platform
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple


class Gpu(NamedTuple):
    name: str
    used_mib: int


def processor_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    found = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    name = found.get("model name", platform.processor() or platform.machine())
    if "cpu family" in found:
        name += f", family {found['cpu family']} model {found['model']}"
    return name


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def gpus(devices: str | None) -> list[Gpu]:
    """Return the GPUs in `devices`, a value for CUDA_VISIBLE_DEVICES, or all if it is None."""
    if devices == "" or not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", "--query-gpu=name,memory.used", "--format=csv,noheader,nounits"]
    command += [f"--id={devices}"] if devices else []
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    rows = (line.rpartition(", ") for line in done.stdout.splitlines() if not done.returncode)
    return [Gpu(name, int(used) if used.isdigit() else 0) for name, _, used in rows]
