"""From searched configs to the candidates that the confirm loop measures."""

from tuner.k_schedule import with_safe_schedule
from tuner.measure.rounds import Candidate
from tuner.search import Search
from tuner.shortlist import Shortlist
from tuner.space import Choices, complexity

_RANKING_CHANGED = 1.03


def make_candidate(search: Search, choices: Choices, seconds: float) -> Candidate:
    """Its k schedule is added before it is measured, so that an export is just what was run."""
    predictor, searched = search.predictor, search.space.config(choices)
    weights = predictor.simulator.capacity(searched).draft_weight_bytes
    config = with_safe_schedule(predictor, searched, seconds)
    return Candidate(choices, config, complexity(searched, weights), predictor.predict(config))


def not_among(search: Search, fresh: list[Candidate], known: list[Candidate]) -> list[Candidate]:
    """Return those of `fresh` that repeat neither a known candidate nor one another."""
    config = search.space.config
    seen, kept = [(config(each.choices), each.flags, each.may_win) for each in known], []
    for candidate in fresh:
        if (key := (config(candidate.choices), candidate.flags, candidate.may_win)) not in seen:
            seen.append(key)
            kept.append(candidate)
    return kept


def new_leaders(search: Search, known: list[Candidate], seconds: float) -> list[Choices]:
    """With and without speculation, return a config that replay puts clearly ahead of all known."""
    shortlist, leaders = Shortlist(search.space, search.predictor, seconds), []
    for speculative in (False, True):
        side = [each for each in known if each.speculative == speculative]
        failed = [each.choices for each in side if each.failure]
        ranks = [shortlist.rank(each.choices) for each in side if not each.failure]
        tried = [c for c in search.tried.values() if (c["draft"] != "none") == speculative]
        fresh = [c for c in tried if c not in failed and shortlist.in_earnest(c)]
        if best := max(fresh, key=shortlist.rank, default=None):
            violation, merit = shortlist.rank(best)
            margin = violation * _RANKING_CHANGED, merit / _RANKING_CHANGED
            if shortlist.score(best).loads and all(margin > rank for rank in ranks):
                leaders.append(shortlist.polish(best, fixed=("draft",)))
    return leaders
