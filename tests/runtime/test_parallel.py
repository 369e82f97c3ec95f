"""Tensor parallelism, with real processes."""

import pickle
from dataclasses import astuple

import httpx
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from experiments.benchmarks.servers import wait_until_up
from experiments.toy_models import save, toy_model
from runtime import Engine, UserError
from runtime.errors import RankError
from runtime.kernels.interface import Batch
from runtime.parallel.step_input import Pool, StepInput
from runtime.ports import free_port
from tests.helpers import GREEDY, counted, eventually, mixed_params, outputs, prompts
from tuner.storage.files import yaml_text

pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")


@pytest.fixture(scope="module")
def sharded(base):
    engine = Engine(base.replace(tensor_parallel=2))
    yield engine
    engine.library.close()


@pytest.mark.parametrize(
    "changes",
    [
        {"draft": "none", "prefill_chunk": 24},
        {"draft": "ngram", "k": 3},
        {"k": 4, "verify_chunk": 8},
        {"k": 7, "tree_depth": 3, "memory": "400KiB", "verify_chunk": 16},
        {"k": 3, "verification": "block"},
    ],
    ids=str,
)
def test_two_ranks_give_one_ranks_tokens(changes, sharded, engine_with, toys):
    single = engine_with(**{"draft": toys.draft} | changes)
    sharded.reconfigure(single.config.replace(tensor_parallel=2))
    sharded.scheduler.reset()
    inputs, params = prompts(9), mixed_params(9)
    tokens, counters = counted(sharded, inputs, params)
    assert tokens == outputs(single, inputs, params)
    assert (counters.drafts > 0) == (single.config.draft != "none")


def test_each_rank_holds_half(sharded, engine_with):
    half, whole = (each.library.target.footprint for each in (sharded, engine_with()))
    assert 2 * half.block_bytes == whole.block_bytes
    assert half.weight_bytes == pytest.approx(whole.weight_bytes / 2, rel=0.05)


def test_biases_a_shared_kv_head_and_an_odd_vocabulary(base, tmp_path):
    shape = {"num_key_value_heads": 1, "vocab_size": 259, "tie_word_embeddings": True}
    model = toy_model(attention_bias=True, mlp_bias=True, **shape)
    config = base.replace(target=save(model, tmp_path), kernels="reference")
    engine, inputs = Engine(config.replace(tensor_parallel=2)), [[0, 129, 130, 258], *prompts(3)]
    assert outputs(engine, inputs, GREEDY) == outputs(Engine(config), inputs, GREEDY)

    (follower,) = engine.library.target.followers.processes
    engine.scheduler.on_step.append(lambda *_: follower.kill())
    with pytest.raises(RankError, match="Rank 1 got signal 9"):
        outputs(engine, inputs, GREEDY)


def test_ranks_that_do_not_divide_the_heads_are_refused(base):
    with pytest.raises(UserError, match="use one of 1, 2, 4"):
        Engine(base.replace(tensor_parallel=3))


@pytest.mark.parametrize("victim", ["rank", "driver"])
def test_when_one_process_of_a_server_dies_so_does_the_other(victim, base, tuner, tmp_path):
    path, port = tmp_path / "c.yaml", free_port()
    path.write_text(yaml_text(base.replace(tensor_parallel=2).as_dict()))
    server, url = tuner("serve", path, "--port", port), f"http://127.0.0.1:{port}"
    try:
        wait_until_up(f"{url}/health", server)
        body = {"prompt": "x", "max_tokens": 3, "ignore_eos": True}
        assert httpx.post(f"{url}/v1/completions", json=body, timeout=120).is_success
        children = psutil.Process(server.pid).children()
        (rank,) = [child for child in children if "follower" in " ".join(child.cmdline())]
        (rank if victim == "rank" else server).kill()
        said = server.communicate(timeout=60)[0]
    finally:
        server.kill()
    eventually(lambda: not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE, 30)
    if victim == "rank":
        assert (server.returncode, said.splitlines()[-1]) == (
            2,
            "Error: Rank 1 got signal 9, so the engine has stopped. Restart it.",
        )


def tensors(kind, dimensions):
    shapes = array_shapes(min_dims=dimensions, max_dims=dimensions, min_side=0)
    return arrays(kind, shapes).map(torch.from_numpy)


ROWS, SIZES = tensors("int32", 1), st.integers(0, 2**40)


@given(
    st.builds(
        StepInput,
        st.builds(Batch, *[ROWS] * 5, tensors("int32", 2), tensors("int64", 1), SIZES),
        st.lists(tensors("int64", 1), max_size=12),
        tensors("int32", 2),
        st.builds(Pool, SIZES, SIZES, SIZES),
        st.lists(SIZES, min_size=1),
    )
)
def test_a_steps_input_is_flat_and_rebuilds_equal(step):
    flat = step.flatten()
    assert {type(value).__name__ for value in flat.values()} == {"ndarray", "int"}
    rebuilt = StepInput.rebuild(pickle.loads(pickle.dumps(flat)), torch.device("cpu"))
    torch.testing.assert_close(astuple(rebuilt), astuple(step), rtol=0, atol=0)
