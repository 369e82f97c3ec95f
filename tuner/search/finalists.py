"""This module turns searched configs into the finalists that the confirm loop measures."""

from runtime.errors import UserError
from runtime.proposers.registry import proposer_for
from tuner.measure.rounds import Finalist
from tuner.search.k_schedule import with_safe_schedule
from tuner.search.optimizer import Search
from tuner.search.shortlist import Shortlist
from tuner.search.space import Knobs, complexity

_RANKING_CHANGED = 1.03


def make_finalist(search: Search, knobs: Knobs, seconds: float) -> Finalist:
    """Return a finalist with its k schedule, so that an export is just what was measured."""
    predictor, searched = search.predictor, search.space.config(knobs)
    weights = predictor.simulator.capacity(searched).draft_weight_bytes
    config = with_safe_schedule(predictor, searched, seconds)
    return Finalist(knobs, config, complexity(searched, weights), predictor.predict(config))


def shortlist_finalists(search: Search, count: int, reach: float, seconds: float) -> list[Finalist]:
    """Return the tuned baseline and `count` speculative finalists, and store each as a trial."""
    shortlist = Shortlist(search.space, search.predictor, seconds)
    if not (chosen := shortlist.finalists(list(search.tried.values()), count, reach)):
        raise UserError("No config of this search fits in `memory`; raise it.")
    for knobs in chosen:
        search.add(knobs)
    return [make_finalist(search, knobs, seconds) for knobs in chosen]


def not_among(search: Search, fresh: list[Finalist], known: list[Finalist]) -> list[Finalist]:
    """Return those of `fresh` that repeat neither a known finalist nor one another."""
    config = search.space.config
    seen, kept = [(config(each.knobs), each.flags, each.may_win) for each in known], []
    for finalist in fresh:
        if (key := (config(finalist.knobs), finalist.flags, finalist.may_win)) not in seen:
            seen.append(key)
            kept.append(finalist)
    return kept


def new_leaders(search: Search, known: list[Finalist], seconds: float) -> list[Knobs]:
    """Return the configs that replay puts clearly ahead of all `known` ones.

    There is at most one with speculation, and one without.
    """
    shortlist, leaders = Shortlist(search.space, search.predictor, seconds), []
    for speculative in (False, True):
        side = [each for each in known if each.speculates == speculative]
        failed = [each.knobs for each in side if each.failure]
        ranks = [shortlist.rank(each.knobs) for each in side if not each.failure]
        tried = [
            knobs
            for knobs in search.tried.values()
            if proposer_for(knobs["draft"]).speculates == speculative
        ]
        fresh = [each for each in tried if each not in failed and shortlist.drafts_at_load(each)]
        if best := max(fresh, key=shortlist.rank, default=None):
            violation, merit = shortlist.rank(best)
            margin = violation * _RANKING_CHANGED, merit / _RANKING_CHANGED
            if shortlist.score(best).loads and all(margin > rank for rank in ranks):
                leaders.append(shortlist.polish(best))
    return leaders
