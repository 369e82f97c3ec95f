"""A study's first two phases, record and profile. Each piece is cached in the study folder under
a key of what it depends on, which the SLO, the load and the search space are not."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from runtime.config import MAX_K, is_model
from runtime.params import SamplingParams
from tuner import __version__
from tuner.progress import Phase, Progress
from tuner.replay.costs import Timing
from tuner.replay.record import Answer, Guesses, Record
from tuner.spec import Study
from tuner.store import StudyFolder, fingerprint
from tuner.workload.corpus import Prompt

if TYPE_CHECKING:
    from tuner.builtin.testbed import Testbed

T = TypeVar("T")

_USUAL_TAIL = 16


class OutOfTimeError(Exception):
    pass


class Evidence:
    def __init__(
        self,
        study: Study,
        folder: StudyFolder,
        testbed: "Testbed",
        progress: Progress,
        seconds_left: Callable[[], float],
    ) -> None:
        self._study, self._folder, self._testbed = study, folder, testbed
        self._progress, self._seconds_left = progress, seconds_left
        self._models = [name for name in study.drafts if is_model(name)]
        self._worked = False
        self._setting = (
            testbed.hardware,
            __version__,
            testbed.revisions[study.target],
            testbed.base.model_dump(include={"dtype", "kernels", "draft_quantization"}),
        )

    def record(self, prompts: list[Prompt]) -> Record:
        testbed, progress = self._testbed, self._progress
        largest_k = max(
            testbed.base.replace(draft="ngram", k=k).max_k for k in self._study.search.k
        )
        tail = _USUAL_TAIL if largest_k <= _USUAL_TAIL else MAX_K
        key = [(prompt.tokens, prompt.params) for prompt in prompts], tail
        tokens = sum(prompt.params.max_tokens or 0 for prompt in prompts)
        task = f"Recording {len(prompts)} answers", tokens
        answers = self._get(
            "record", task, key, list[Answer], lambda: testbed.answer(prompts, tail)
        )

        def guess(draft: str) -> list[Guesses]:
            guesses = []
            for prompt, answer in zip(prompts, answers, strict=True):
                guesses.append(testbed.guess(draft, prompt, answer))
                progress.advance()
            return guesses

        guesses = {}
        for draft in self._models:
            task = f"Reading them with {draft}", len(prompts)
            draft_key = key, answers, testbed.revisions[draft]
            guesses[draft] = self._get(
                "record", task, draft_key, list[Guesses], partial(guess, draft)
            )
        return Record(prompts, answers, guesses)

    def profile(self, prompts: list[Prompt]) -> list[Timing]:
        # Sampling costs what the dearest request of a batch makes it cost.
        params = SamplingParams(
            temperature=float(any(prompt.params.temperature for prompt in prompts)),
            top_p=0.9 if any(prompt.params.filters for prompt in prompts) else 1,
            seed=0,
        )
        timings = []
        for draft in ("none", *self._models):
            key = params, draft, self._testbed.revisions.get(draft)
            task = f"Profiling {self._study.target if draft == 'none' else draft}", 1
            time_steps = partial(self._testbed.profile, draft, params)
            timings += self._get("profile", task, key, list[Timing], time_steps)
        return timings

    def _get(
        self, phase: Phase, task: tuple[str, int], key: Any, kind: type[T], compute: Callable[[], T]
    ) -> T:
        def work() -> T:
            # Every run does at least one piece, so that repeating the command always gets on.
            if self._worked and self._seconds_left() < 0:
                raise OutOfTimeError
            self._worked = True
            self._progress.start(phase, *task)
            return compute()

        return self._folder.cached(f"{phase}s/{fingerprint(self._setting, key)}.json", kind, work)
