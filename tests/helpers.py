import random
import time

from runtime import SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=24)


def prompts(count, seed=0, longest=70):
    """Token ids of varied length. Every third starts like the first, to exercise the cache."""
    rng = random.Random(seed)
    shared = [rng.randrange(256) for _ in range(35)]
    return [
        (shared if index % 3 == 0 else [])
        + [rng.randrange(256) for _ in range(rng.randint(1, longest))]
        for index in range(count)
    ]


def mixed_params(count, **changes):
    """Greedy and seeded requests of varied length."""
    kinds = [{"temperature": 0}, {"temperature": 0.8}, {"top_k": 8}, {"top_p": 0.8}]
    return [
        SamplingParams(**{"seed": i, "max_tokens": 6 + i * 7 % 23, **kinds[i % 4], **changes})
        for i in range(count)
    ]


def outputs(engine, inputs, params):
    return [completion.tokens for completion in engine.generate(inputs, params)]


def counted(engine, inputs, params):
    """The outputs, and what the counters gained meanwhile."""
    before = engine.scheduler.counters.copy()
    return outputs(engine, inputs, params), engine.scheduler.counters.plus(before, -1)


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)
    return result
