"""One suite for every backend: `check_kernels` over random shapes."""

import os
import random
import subprocess
import sys

import pytest
import torch

from runtime import UserError
from runtime.kernels.check import Case, check_kernels
from runtime.kernels.cpu import CpuKernels
from tests.conftest import ROOT


def random_case(seed, sizes=(16, 32, 64, 80)):
    rng = random.Random(seed)
    kv_heads = rng.randint(1, 3)
    entries = [
        (rng.randint(0, 150), rng.choice([0, 1, 1, 2, 7, 40])) for _ in range(rng.randint(1, 5))
    ]
    heads = kv_heads * rng.choice([1, 3, 4, 7]), kv_heads, rng.choice(sizes), rng.random() < 0.5
    return Case(*heads, rng.choice([100, 5000]), entries=(*entries, (0, 1)), seed=seed)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(
    ("dtype", "int8"), [("float32", False), ("bfloat16", False), ("bfloat16", True)]
)
def test_cpu_kernels_match_the_reference(dtype, int8, seed):
    check_kernels(CpuKernels(getattr(torch, dtype)), random_case(seed)._replace(int8=int8))


@pytest.mark.parametrize(
    ("kernel", "named"), [("attention", "attention"), ("gated", "gated"), ("pick", "sampling")]
)
def test_a_wrong_kernel_is_named(kernel, named, monkeypatch):
    kernels = CpuKernels(torch.float32)
    right = getattr(kernels, kernel)
    monkeypatch.setattr(kernels, kernel, lambda *arguments: right(*arguments) + 1)
    with pytest.raises(UserError, match=named):
        check_kernels(kernels, random_case(0))


def test_the_users_thread_count_survives_loading():
    code = (
        "import torch, runtime.kernels.cpu as c; c.CpuKernels(None); print(torch.get_num_threads())"
    )
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=env) == b"1\n"


def in_subprocess(function, *arguments, **env):
    """Triton decides at import whether to interpret, so each mode needs a process."""
    code = f"from tests.runtime.triton_checks import {function}; {function}(*{arguments!r})"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT, env=os.environ | env)


@pytest.mark.triton
def test_triton_kernels_match_the_reference_when_interpreted(toys):
    pytest.importorskip("triton")
    in_subprocess("interpret", toys.target, toys.draft, TRITON_INTERPRET="1")


@pytest.mark.triton
def test_triton_kernels_compile_for_sm_80_and_sm_90():
    pytest.importorskip("triton")
    in_subprocess("compile_all", TRITON_INTERPRET="0")
