"""The CPU's threads run a whole pass together."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from runtime import EngineConfig
from runtime.kernels.cpu import team
from runtime.kernels.interface import Batch
from runtime.models.library import ModelLibrary
from tests.conftest import ROOT


def compare_teams(target):
    """Run a long prompt, and then a few rows, with teams of several sizes."""
    model = ModelLibrary(EngineConfig(target=target, dtype="bfloat16")).target
    tokens = torch.randint(256, (606,), generator=torch.Generator().manual_seed(0)).int()
    results = []
    for threads in (1, 2, 3, 5):
        model.kernels.threads = threads
        cache = model.view_cache(torch.zeros(40 * model.footprint.block_bytes, dtype=torch.uint8))
        for first, end in ((0, 601), (601, 606)):
            at, counts = torch.arange(first, end).int(), torch.tensor([0, end - first, end]).int()
            tables, mask = torch.arange(40).int()[None], at.long() * 0
            batch = Batch(tokens[first:end], at, at, counts[:2], counts[2:], tables, mask, len(at))
            results.append(model.logits(model.forward(batch, cache)))
    assert results[0].std() > 0
    assert all(torch.equal(result, results[index % 2]) for index, result in enumerate(results))


@pytest.mark.parametrize("limit", ["5", "2"], ids=["all threads start", "only two start"])
def test_logits_do_not_depend_on_the_number_of_threads(toys, limit):
    code = f"from tests.runtime.test_team import compare_teams; compare_teams({toys.target!r})"
    env = os.environ | {"NUMBA_NUM_THREADS": "5", "OMP_THREAD_LIMIT": limit}
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT, env=env, timeout=600)


def first_thread_allocates(threads, size):
    out = team.output(threads, 1, 1)
    for _ in range(*team.begin(threads, 1, 0)):
        out[0, 0] = np.ones(size, np.float32).sum()
    team.finish(threads)
    team.wait(threads, threads.counters[:0])
    return out


def test_a_thread_that_runs_out_of_memory_leaves_none_waiting():
    run, memory = team.together(first_thread_allocates), team.buffers_for(64)
    assert run(2, memory, 0, (), (7,)).tolist() == [[7]]
    with pytest.raises(MemoryError):
        run(2, memory, 0, (), (2**58,))
