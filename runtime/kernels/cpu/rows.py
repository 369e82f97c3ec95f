"""These kernels treat each row by itself: normalisation and the gated activation."""

import numpy as np

from runtime.kernels.cpu.arrays import row_of
from runtime.kernels.cpu.jit import kernel
from runtime.kernels.cpu.scalars import exp, inverse_rms
from runtime.kernels.cpu.team import Team, begin, finish, output, team_kernel


@kernel()
def normalise(source: np.ndarray, weight: np.ndarray, eps: float, out: np.ndarray) -> None:
    scale = inverse_rms(source, eps)
    for index in range(len(source)):
        out[index] = source[index] * scale * weight[index]


@team_kernel
def add_rms_norm(
    team: Team, residual: np.ndarray, update: np.ndarray | None, weight: np.ndarray, eps: float
) -> np.ndarray:
    out = output(team, len(residual), len(weight))
    for row in range(*begin(team, len(out), out.size)):
        line = row_of(residual, row)
        if update is not None:
            added = row_of(update, row)
            for index in range(len(line)):
                line[index] += added[index]
        normalise(line, weight, eps, row_of(out, row))
    finish(team)
    return out


@team_kernel
def gated(team: Team, gate_up: np.ndarray) -> np.ndarray:
    width = gate_up.shape[1] // 2
    out = output(team, len(gate_up), width)
    first, last = begin(team, width, gate_up.size)
    for row in range(len(out)):
        gate, line = row_of(gate_up, row)[first:], row_of(out, row)[first:last]
        up = gate[width:]
        for index in range(len(line)):
            line[index] = gate[index] / (np.float32(1) + exp(-gate[index])) * up[index]
    finish(team)
    return out


@team_kernel
def keep_rows(team: Team, x: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    for row in range(*begin(team, len(wanted), 0)):
        source, line = row_of(x, wanted[row]), row_of(x, row)
        for index in range(len(line)):
            line[index] = source[index]
    finish(team)
    return x[: len(wanted)]
