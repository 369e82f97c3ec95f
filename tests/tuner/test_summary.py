"""The words of a result must give the true cause, and the interval."""

import pytest

from runtime import EngineConfig
from tuner.report.exports import header
from tuner.report.summary import summary
from tuner.storage.result import FinalistResult, Interval, Result
from tuner.study.notes import prediction_notes

PLAIN = EngineConfig(target="t")
DRAFTED = PLAIN.replace(draft="d")


def finalist(config, measured=10, length=3, **fields):
    figures = {"requests": 6, "throughput": 10, "latency": 1, "ttft_p95": 1, "preemptions": 0}
    figures |= {"cache_hit_rate": 0, "acceptance_length": 3}
    return FinalistResult(
        config=config.as_dict(),
        predicted=10,
        measured=measured,
        rounds=6,
        predicted_figures={"load": figures},
        measured_figures={"load": figures | {"acceptance_length": length}},
        **fields,
    )


def result(verdict, best=DRAFTED, unmet=(), **fields):
    made = {"study": "s", "objective": "throughput", "seconds": 1, "hardware": "h", "seeds": {}}
    made |= {"versions": {}, "revisions": {}, "stopped_by": "budget"}
    made |= {"speedup": Interval(value=1.36, low=0.67, high=2.75)}
    made |= {"finalists": [finalist(PLAIN, unmet=unmet), finalist(DRAFTED, unmet=unmet)]}
    return Result(verdict=verdict, best=best.as_dict(), **made | fields)


@pytest.mark.parametrize("unmet", [[], ["ttft_p95"]])
@pytest.mark.parametrize(
    "verdict", ["speculate", "no_speculation", "tie", "infeasible", "unconfirmed"]
)
def test_every_header_gives_the_interval_once(verdict, unmet):
    assert header(result(verdict, unmet=unmet), DRAFTED, {}).count("0.67 to 2.75") == 1


@pytest.mark.parametrize(
    ("stop", "cause"),
    [("budget", "`budget`"), ("rounds", "`search.rounds`"), ("launches", "`engine.launches`")],
)
def test_an_unconfirmed_summary_says_what_ran_out_and_what_would_settle_it(stop, cause):
    said = summary(
        result("unconfirmed", stopped_by=stop, rounds_to_settle=9, seconds_to_settle=600)
    )
    assert "not known yet" in said
    assert cause in said
    assert "An estimated 9 more rounds, or 10 minutes, would settle it." in said


@pytest.mark.parametrize(
    ("rate", "link"),
    [
        (40.4, "missed at this load, but is predicted to hold for random arrivals of up to: 40.4"),
        (0, "no request rate at which this SLO holds"),
    ],
)
def test_an_infeasible_summary_links_the_highest_rate_to_the_load(rate, link):
    said = summary(result("infeasible", unmet=["ttft_p95"], predicted_max_rate={"baseline": rate}))
    assert (link in said, "Predicted highest rate" in said) == (True, False)


@pytest.mark.parametrize(
    ("baseline", "length", "cause"),
    [
        (2.4, 3, "the error is there without speculation"),
        (10, 1.1, "yielded 1.1 tokens a step, and replay expected 3.0"),
        (10, 3, "its steps cost more"),
    ],
)
def test_a_finalist_far_from_its_prediction_is_named_with_the_cause(baseline, length, cause):
    notes = prediction_notes(
        [finalist(PLAIN, baseline), finalist(DRAFTED, 2.5, length)], "throughput"
    )
    assert notes[-1].startswith("d, k = 4 measured 0.25 times its predicted throughput")
    assert (cause in notes[-1], len(notes)) == (True, 1 + (baseline != 10))
