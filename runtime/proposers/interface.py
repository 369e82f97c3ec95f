"""This protocol is all that the engine and the tuner know about a source of draft tokens."""

from typing import NamedTuple, Protocol

from runtime.blocks import BlockPool
from runtime.counters import Counters
from runtime.step import ScheduledRequest


class DraftKv(NamedTuple):
    """A draft model keeps its KV in this pool, for sequences of up to `context` tokens."""

    pool: BlockPool
    context: int
    counters: Counters


class Proposer(Protocol):
    """A proposer says what it needs, and plans each request's draft tokens for the device.

    It can copy tokens from earlier text, run a model, or do both. It holds no state, so one
    instance serves any number of engines and replays. To add one, implement this protocol, name it
    in `registry.py`, and add it to the cases of `tests/tuner/test_proposers.py`.
    """

    kind: str  # Configs and engine adapters know the proposer by this name.
    model: str = ""  # This is the checkpoint that it loads, if it has one of its own.
    speculates: bool = True
    needs_kv: bool = False  # It runs a model, which takes weights and KV from the memory budget.
    needs_hidden_states: bool = False  # It reads the target's hidden states.
    # It reads the newest token on the host, so a step cannot be planned while another is running.
    needs_last_token: bool = False
    # Replay needs a record of its guess at each token. Without this, the text alone is enough.
    records_guesses: bool = False

    def copy_length(self, match: int, k: int) -> int:
        """Return how many tokens to copy, at most `k`, after a match of `match` tokens."""
        return 0

    def branches(self, scheduled: ScheduledRequest) -> bool:
        """Return whether its model would draft a tree for this request."""
        return False

    def plan_model(self, scheduled: ScheduledRequest, k: int, budget: int, kv: DraftKv) -> int:
        """Plan up to `k` tokens from its model for a request that copies none.

        Draft tokens and catch-up tokens together may take `budget`. Return the catch-up tokens.
        """
        return 0
