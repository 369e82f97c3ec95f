"""This module turns a config's `draft` into its proposer, and is the only one to parse that."""

from functools import lru_cache

from runtime.proposers.draft_model import DraftHead, DraftModel
from runtime.proposers.interface import Proposer
from runtime.proposers.lookup import NgramLookup, SuffixLookup

NO_DRAFT = "none"


class NoDraft(Proposer):
    kind, speculates = NO_DRAFT, False


DRAFTS_WITHOUT_MODEL: dict[str, Proposer] = {
    proposer.kind: proposer for proposer in (NoDraft(), NgramLookup(), SuffixLookup())
}
HEAD_KINDS = ("eagle", "eagle3", "mtp")
DRAFT_KEYWORDS = (*DRAFTS_WITHOUT_MODEL, "mtp")  # These drafts are named without a model.


@lru_cache(maxsize=1024)
def proposer_for(draft: str, copy_from: int = 0, tree_depth: int = 0) -> Proposer:
    """Return the proposer for a keyword, a head such as `eagle3:MODEL`, or a model's name."""
    if draft in DRAFTS_WITHOUT_MODEL:
        return DRAFTS_WITHOUT_MODEL[draft]
    kind, _, model = draft.partition(":")
    if kind.lower() in HEAD_KINDS:
        return DraftHead(model.strip(), copy_from, tree_depth, kind.lower())
    return DraftModel(draft, copy_from, tree_depth)


def draft_name(kind: str, model: str | None) -> str:
    """Return the `draft` that names a proposer of this kind with this model."""
    if kind == DraftModel.kind:
        return model or NO_DRAFT
    return f"{kind}:{model}" if model else kind
