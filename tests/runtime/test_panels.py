"""The CPU's packed weights and their product."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runtime.kernels.cpu import CpuKernels
from runtime.kernels.cpu.processor import BF16_DOT

FORMATS = [("float32", False), ("bfloat16", False), ("bfloat16", True)]


def gaussian(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@given(
    seed=st.integers(0, 2**32 - 1),
    outputs=st.integers(1, 70),
    inputs=st.sampled_from([1, 2, 63, 64, 301, 2049, 4100]),
    exponent=st.integers(-130, 125),
    strange=st.sampled_from([0, 0.001, 0.05, 1]),
)
def test_every_bf16_weight_comes_back_bit_for_bit(seed, outputs, inputs, exponent, strange):
    rng = np.random.default_rng(seed)
    weight = (gaussian(seed, outputs, inputs) * 2.0**exponent).bfloat16()
    bits, replaced = weight.view(torch.int16).numpy(), rng.random(weight.shape) < strange
    bits[replaced] = rng.integers(-(2**15), 2**15, replaced.sum())
    weight = weight.nan_to_num(0, 0, 0)
    kernels = CpuKernels(torch.bfloat16)
    matrix = kernels.pack(weight.split(32))
    embedded = kernels.embed(matrix, np.arange(outputs, dtype=np.int32))
    assert np.array_equal(embedded.view(np.int32), weight.float().numpy().view(np.int32))

    columns = rng.integers(inputs, size=20)
    picked = kernels.linear((np.arange(inputs) == columns[:, None]).astype(np.float32), matrix)
    wanted = weight.float().numpy().T[columns]
    normal = np.abs(wanted) >= 2.0**-126  # The bf16 dot product reads smaller values as 0.
    assert np.array_equal(picked[normal], wanted[normal])


@pytest.mark.skipif(not BF16_DOT, reason="only the bf16 dot product reads 12-bit weights")
@pytest.mark.parametrize(("pruned", "bits"), [(0, 12.2), (0.5, 16.5)])
def test_weights_take_twelve_bits_and_never_much_over_sixteen(pruned, bits):
    weight = gaussian(0, 256, 2048) * (gaussian(1, 256, 2048).sigmoid() > pruned)
    weight[:128] /= 1000  # Each panel has a range of its own.
    assert CpuKernels(torch.bfloat16).pack([weight]).nbytes * 8 / weight.numel() < bits


@pytest.mark.parametrize(("dtype", "int8"), FORMATS)
@pytest.mark.parametrize("inputs", [70, 4300])
def test_a_rows_product_does_not_depend_on_its_batch(inputs, dtype, int8):
    kernels = CpuKernels(getattr(torch, dtype))
    weight, bias, x = gaussian(0, 170, inputs), gaussian(1, 170), gaussian(2, 210, inputs).numpy()
    matrix = kernels.pack([weight], bias, int8)
    whole = kernels.linear(x, matrix)
    wanted = x @ weight.numpy().T + bias.numpy()
    assert np.abs(whole - wanted).max() < (1e-4 if dtype == "float32" else 0.07) * inputs**0.5
    for rows in (*range(1, 14), 25, 97):
        assert np.array_equal(kernels.linear(x[-rows:], matrix), whole[-rows:])


def test_an_outlier_spoils_only_its_own_group_of_int8_activations():
    kernels, weight, x = CpuKernels(torch.bfloat16), gaussian(0, 32, 640), gaussian(1, 1, 640)
    weight[:, :64], x[0, 0] = 0, 1e4
    got = kernels.linear(x.numpy(), kernels.pack([weight], int8=True))
    assert np.abs(got - (x @ weight.T).numpy()).max() < 1
