"""A k schedule keeps a config from losing at the batch sizes that its study did not measure."""

import math
import time

from runtime.config import EngineConfig
from tuner.search.predictor import Predictor

LOSES = 0.98  # A predicted speedup below this is called a loss.
_BATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_WORTH_DRAFTING = 1.05  # Nothing is measured there, so a smaller predicted gain is not trusted.


def speedup_at(predictor: Predictor, config: EngineConfig, batch: int) -> float:
    """Return replay's throughput over that without speculation, with `batch` requests in flight."""
    loaded = predictor.with_load("throughput", {}, concurrency=batch, requests=3 * batch)
    plain = loaded.predict(config.without_draft()).merit("throughput")
    return loaded.predict(config).merit("throughput") / plain if plain else 0


def with_safe_schedule(
    predictor: Predictor, config: EngineConfig, seconds: float = math.inf, measured: int = 0
) -> EngineConfig:
    """Return `config` with k lowered, down to 0, at batch sizes where a smaller k does better.

    It keeps its k at the concurrencies that it was tuned for, and in batches of up to `measured`.
    Past the sizes that were replayed within `seconds`, k is 0. A pinned k is left alone, and
    `k: auto` needs no schedule.
    """
    search, end = predictor.study.search, time.monotonic() + seconds
    if not config.max_k or config.k == "auto" or len(set(map(str, search.k))) == 1:
        return config
    if not search.schedules:
        return config
    tuned, schedule = _tuned_batches(predictor, config), {}
    start, k = 1, config.max_k
    for batch in _batches(predictor, config):
        least = max((config.k_at(later) for later in tuned if later >= batch), default=0)
        if start > max(*tuned, measured) and (not k or time.monotonic() > end):
            break
        k = max(min(k, config.k_at(batch)), least)
        if batch in tuned or start <= measured:
            k = config.k_at(batch)
        elif k > least:
            k = max(_best_k(predictor, config, batch, k), least)
        # Gains fall as the batch grows, so this k also does for the sizes since the last one.
        schedule[start], start = k, batch + 1
    if start <= config.max_batch:
        schedule[start] = 0
    return config.replace(k=schedule)


def speedups_by_batch(predictor: Predictor, config: EngineConfig) -> dict[int, float]:
    """Return `speedup_at` for growing batches, up to the first that loses or drafts nothing."""
    speedups = {}
    tuned = max(_tuned_batches(predictor, config))
    for batch in _batches(predictor, config) if config.max_k else ():
        speedups[batch] = speedup_at(predictor, config, batch)
        if batch > tuned and (speedups[batch] < LOSES or not config.k_at(batch)):
            break
    return speedups


def _best_k(predictor: Predictor, config: EngineConfig, batch: int, k: int) -> int:
    """Step down from `k` for as long as that helps, or the gain is too small to trust."""

    def speedup(k: int) -> float:
        return speedup_at(predictor, config.replace(k=k), batch)

    enough = _WORTH_DRAFTING * speedup(0)  # Some engines run their draft even then.
    while k > 1 and (speedup(k) < enough or speedup(k - 1) > speedup(k)):
        k -= 1
    return k if speedup(k) >= enough else 0


def _tuned_batches(predictor: Predictor, config: EngineConfig) -> set[int]:
    """Return the batch sizes that the study tuned for. Scheduled arrivals count as 1."""
    loads = predictor.study.workload.loads
    return {min(x.value, config.max_batch) if x.kind == "concurrency" else 1 for x in loads}


def _batches(predictor: Predictor, config: EngineConfig) -> list[int]:
    largest = min(config.max_batch, _BATCHES[-1])
    sizes = {size for size in _BATCHES if size < largest}
    return sorted(sizes | {largest} | _tuned_batches(predictor, config))
