import re

import optuna
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.tuner.worlds import world
from tuner.backends.registry import backend_for
from tuner.search.optimizer import Search
from tuner.search.parameters import Parameter
from tuner.search.predictions import max_rate, overload_notes
from tuner.search.shortlist import Shortlist
from tuner.search.space import Space
from tuner.search.trials import ATTRIBUTE, parse_trial, read_trials
from tuner.storage.folder import StudyFolder


def searched(tmp_path, predictor, trials=40, batch=1, reach=0.9):
    space = Space(predictor.study, predictor.base, batch, sampled=False)
    search = Search(StudyFolder(tmp_path), "s", space, predictor)
    search.run(trials)
    shortlist = Shortlist(space, predictor)
    return search, shortlist, shortlist.finalists(list(search.tried.values()), 2, reach)


def test_knobs_that_never_bind_keep_their_defaults(tmp_path):
    predictor = world()
    search, shortlist, (baseline, best, second) = searched(tmp_path, predictor)
    assert search.space.config(baseline) == predictor.base
    assert search.space.config(best) == predictor.base.replace(draft="d", k=7)  # 8 rows are free
    assert second["k"] == 6
    statuses = {effect.knob: effect.status for effect in shortlist.effects(best)}
    assert (statuses["k"], statuses["verify_chunk"], statuses["draft_kv_share"]) == (
        "tuned",
        "never bound",
        "never bound",
    )


@pytest.mark.parametrize(("engine", "runner_up"), [("builtin", "d"), ("vllm", "ngram")])
def test_an_external_engine_measures_a_draft_from_further_behind(engine, runner_up, tmp_path):
    """Each answer quotes its prompt four times, so that a lookup drafts and gains a little."""
    predictor = world(match=0.4, engine=engine, search={"draft": ["d", "ngram"]})
    record = predictor.simulator.record
    for prompt, answer in zip(record.prompts, record.answers, strict=True):
        answer.tokens[:12] = [prompt.tokens[i + j] for i in (0, 5, 10, 15) for j in range(3)]
    reach = backend_for(predictor.study).finalist_reach
    _, _, (_, best, second) = searched(tmp_path, predictor, reach=reach)
    assert (best["draft"], second["draft"]) == ("d", runner_up)


def test_trials_are_distinct_stored_for_stock_optuna_and_resumed(tmp_path):
    searched(tmp_path, world(), trials=25)
    before = read_trials(StudyFolder(tmp_path), "s")
    searched(tmp_path, world(), trials=40)
    trials = read_trials(StudyFolder(tmp_path), "s")
    assert (len(before), trials[:25]) == (25, before)
    assert len({str(trial.knobs) for trial in trials}) == 40
    assert read_trials(StudyFolder(tmp_path), "s", after=37) == trials[38:]
    stock = optuna.load_study(study_name="s", storage=f"sqlite:///{tmp_path}/study.db")
    assert stock.best_value == max(trial.predicted.values["throughput"] for trial in trials)


def test_our_query_reads_what_optunas_own_api_does(tmp_path):
    """If this fails after an upgrade of Optuna, `tuner/search/trials.py` must follow its tables."""
    for name, trials in (("other", 3), ("s", 12)):
        predictor = world()
        space = Space(predictor.study, predictor.base, 1, sampled=False)
        Search(StudyFolder(tmp_path), name, space, predictor).run(trials)
    stock = optuna.load_study(study_name="s", storage=f"sqlite:///{tmp_path}/study.db")
    wanted = [parse_trial(trial.number, trial.user_attrs[ATTRIBUTE]) for trial in stock.trials]
    assert (len(wanted), read_trials(StudyFolder(tmp_path), "s")) == (12, wanted)


def test_optuna_is_given_numbers_and_stores_the_ones_that_were_replayed(tmp_path):
    searched(tmp_path, world(search={"k": [2, 3, 7, "auto"], "prefill_chunk": [40, 100, 900]}))
    trials = optuna.load_study(study_name="s", storage=f"sqlite:///{tmp_path}/study.db").trials
    kinds = {name: type(each) for trial in trials for name, each in trial.distributions.items()}
    assert (kinds["k"], kinds["prefill_chunk"]) == (optuna.distributions.IntDistribution,) * 2
    assert kinds["draft_kv_share"] == optuna.distributions.FloatDistribution
    for trial, stored in zip(trials, read_trials(StudyFolder(tmp_path), "s"), strict=True):
        assert trial.params["prefill_chunk"] == stored.knobs["prefill_chunk"]
    assert {trial.params.get("k", trial.params.get("k_kind")) for trial in trials} == {
        *(2, 3, 7),
        *("auto", None),
    }


@given(
    st.sampled_from(["k", "copy_from", "draft_kv_share"]),
    st.lists(st.integers(0, 9) | st.just("auto"), min_size=1, unique=True),
)
def test_a_parameter_gives_only_allowed_values_and_reads_each_back(name, values):
    if name == "draft_kv_share":
        values = [value if value == "auto" else value / 10 for value in values]
    parameter, study = Parameter(name, values), optuna.create_study()
    assert [parameter.decode(parameter.encode(value)) for value in values] == values
    assert {parameter.suggest(study.ask()) for _ in range(10)} <= set(values)


def test_a_small_space_is_exhausted(tmp_path):
    pins = {"k": [2, 3], "prefill_chunk": 64, "verify_chunk": 8, "draft_kv_share": 0.2}
    search, _, _ = searched(tmp_path, world(search=pins))
    assert len(search.tried) == 3


def test_light_and_heavy_load_together_call_for_a_schedule(tmp_path):
    predictor = world(match=0.6, workload={"concurrency": [1, 16], "requests": 16})
    search, _, (_, best, *_) = searched(tmp_path, predictor, batch=16)
    config = search.space.config(best)
    assert config.k_at(1) >= 4
    assert config.k_at(16) == 0


def test_a_schedule_that_one_k_equals_is_polished_to_that_k(tmp_path):
    predictor = world(workload={"concurrency": 2, "requests": 120})
    search, shortlist, _ = searched(tmp_path, predictor, 1, batch=2)
    start = search.space.complete({"draft": "d", "k": 7, "busy_from": 2, "busy_k": 3})
    assert search.space.config(start).k == {1: 7, 2: 3}
    assert search.space.config(shortlist.polish(start)).k == 3


def test_a_fixed_k_is_polished_even_where_k_auto_leads_the_trials(tmp_path):
    study = {"workload": {"concurrency": [1, 16], "requests": 16}, "search": {"k": [6, 7, "auto"]}}
    search, shortlist, _ = searched(tmp_path, world(**study), trials=4, batch=16)
    tried = list(search.tried.values())
    assert max(tried, key=shortlist.rank)["k"] == "auto"
    best = search.space.config(shortlist.finalists(tried, 1)[1])
    assert (best.k_at(1), best.k_at(16), best.k != "auto") == (7, 0, True)


def test_where_speculation_loses_its_finalist_still_drafts(tmp_path):
    predictor = world(match=0.3, workload={"concurrency": 16})
    search, shortlist, (baseline, best, *_) = searched(tmp_path, predictor, batch=16)
    assert search.space.config(best).k_at(16) == 1
    assert shortlist.rank(best) < shortlist.rank(baseline)


def test_the_slo_is_a_constraint_and_the_baseline_is_tuned_to_meet_it(tmp_path):
    """A whole prompt in one step stalls the other requests' tokens, past the limit."""
    study = {"workload": {"rate": 0.07}, "slo": {"tpot_p95": "200ms"}, "search": {"draft": "none"}}
    predictor = world(prompt_tokens=400, **study)
    assert predictor.predict(predictor.base).violation > 0
    predictor = world(
        prompt_tokens=400, **study | {"search": {"draft": "none", "prefill_chunk": [8, 512]}}
    )
    _, shortlist, (baseline,) = searched(tmp_path, predictor)
    assert (baseline["prefill_chunk"], shortlist.score(baseline).violation) == (8, 0)
    assert shortlist.effects(baseline)[2].decides_feasibility


@pytest.mark.parametrize("tpe_trials", [640, 0])
def test_several_objectives_give_a_front_from_either_sampler(tpe_trials, tmp_path, monkeypatch):
    monkeypatch.setattr("tuner.search.optimizer._MOST_TPE_TRIALS", tpe_trials)
    study = {"objective": ["throughput", "latency"], "workload": {"concurrency": 12}}
    search, shortlist, _ = searched(tmp_path, world(prompt_tokens=100, **study))
    front = [shortlist.score(knobs).values for knobs in search.front()]
    assert front
    for other in (shortlist.score(knobs).values for knobs in search.tried.values()):
        assert not any(
            other["throughput"] > x["throughput"] and other["latency"] < x["latency"] for x in front
        )
        assert any(
            x["throughput"] >= other["throughput"] and x["latency"] <= other["latency"]
            for x in front
        )


def test_an_overload_is_named_with_a_load_that_fits(tmp_path):
    (tmp_path / "t.csv").write_text("timestamp\n" + "\n".join(str(n / 50) for n in range(2000)))
    for kind, value, key in (("rate", 50, "rate"), ("trace", f"{tmp_path}/t.csv", "time_scale")):
        swamped = world(workload={kind: value})
        (note,), (load,) = overload_notes(swamped), swamped.study.workload.loads
        assert {len(window.jobs) for window in swamped.windows(load)} == {120}
        assert swamped.predict(swamped.base).constraints["growing queue"] > 0
        eased = world(workload={kind: value, key: re.search(f"`{key}: (.*?)`", note)[1]})
        assert eased.utilisation(eased.study.workload.loads[0]) == pytest.approx(0.5, abs=0.02)
        assert (overload_notes(eased), eased.predict(eased.base).violation) == ([], 0)


def test_out_of_time_the_finalists_come_unpolished_from_the_trials(tmp_path):
    search, _, (_, polished, _) = searched(tmp_path, world(), trials=3)
    hurried = Shortlist(search.space, search.predictor, seconds=0)
    _, best = hurried.finalists(list(search.tried.values()), 2)
    assert (polished["k"], best["k"], hurried.effects(best)) == (7, 4, [])  # 4 is the default


def test_the_highest_rate_is_where_the_slo_starts_to_fail():
    predictor = world(slo={"e2e_p90": "8s"})
    rate = max_rate(predictor, predictor.base)
    for factor, holds in ((0.95, True), (1.2, False)):
        loaded = world(slo={"e2e_p90": "8s"}, workload={"rate": rate * factor})
        assert (loaded.predict(loaded.base).violation == 0) == holds
    impossible = world(slo={"e2e_p90": "1s"})
    assert max_rate(impossible, impossible.base) == pytest.approx(0)


def test_a_stored_trial_of_k_auto_without_a_tree_depth_is_a_chain(tmp_path):
    predictor, folder = world(search={"k": ["auto"]}), StudyFolder(tmp_path)

    class WithoutTrees(Space):
        def choose(self, pick):
            knobs = super().choose(lambda name: 0 if name == "tree_depth" else pick(name))
            return {name: value for name, value in knobs.items() if name != "tree_depth"}

    def opened(kind):
        return Search(folder, "s", kind(predictor.study, predictor.base, 1, False), predictor)

    opened(WithoutTrees).run(6)
    drafting = [knobs for knobs in opened(Space).tried.values() if knobs["draft"] == "d"]
    assert {knobs["tree_depth"] for knobs in drafting} == {0}
