"""One suite for every backend: `check_kernels` over random shapes."""

import os
import random
import shutil
import subprocess
import sys

import pytest
import torch
from llvmlite.binding import get_host_cpu_features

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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "features"),
    [("znver3", "avx,avx2,fma"), ("sapphirerapids", "avx,avx2,fma,avx512f,avx512bw,avx512vnni")],
)
def test_other_processors_get_kernels_that_match_the_reference(name, features):
    host = get_host_cpu_features()
    if not all(host.get(feature) for feature in features.split(",")):
        pytest.skip(f"this processor cannot run code for {name}")
    code = """if True:
        from runtime.kernels.cpu import processor
        from tests.runtime.test_kernels import test_cpu_kernels_match_the_reference
        assert not processor.BF16_DOT and processor.INT8_DOT == processor.AVX512
        for seed in range(8):
            test_cpu_kernels_match_the_reference("bfloat16", seed % 2 == 1, seed)
    """
    env = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+" + features.replace(",", ",+")}
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT, env=os.environ | env)


def test_compiled_code_is_not_reused_after_a_file_that_it_calls_has_changed(tmp_path):
    shutil.copytree(ROOT / "runtime", tmp_path / "runtime", ignore=shutil.ignore_patterns("*.nb?"))
    code = "from runtime.kernels.cpu.scalars import exp; exp(1.0); print(len(exp.stats.cache_hits))"

    def compiles():
        return subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path) == b"0\n"

    assert [compiles(), compiles()] == [True, False]
    with (tmp_path / "runtime/kernels/cpu/instructions.py").open("a") as file:
        file.write("# changed\n")
    assert compiles()


def in_subprocess(function, *arguments, **env):
    """Triton decides at import whether to interpret, so each mode needs a process."""
    code = f"from tests.runtime.triton_checks import {function}; {function}(*{arguments!r})"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT, env=os.environ | env)


@pytest.mark.triton
def test_triton_kernels_match_the_reference_when_interpreted(toys):
    pytest.importorskip("triton")
    in_subprocess("interpret", toys.target, toys.draft, TRITON_INTERPRET="1")


@pytest.mark.triton
@pytest.mark.parametrize("capability", [80, 90])
def test_triton_kernels_compile_and_fit_the_card(capability):
    pytest.importorskip("triton")
    in_subprocess("compile_all", capability, TRITON_INTERPRET="0")
