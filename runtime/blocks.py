"""Paged KV blocks and the prefix cache, as plain ids."""

from collections import OrderedDict

from runtime.config import BLOCK_TOKENS


class Lease:
    """One request's hold on one pool."""

    __slots__ = ("blocks", "computed", "published", "room")

    def __init__(self) -> None:
        self.blocks: list[int] = []
        self.room = 0  # tokens that the blocks can hold
        self.computed = 0  # tokens whose KV is written, or will be by steps already launched
        self.published = 0  # leading blocks that the prefix cache has been offered


class BlockPool:
    """A block is in use, idle (unused, but still holding a cached prefix) or empty.

    Time and memory follow the blocks that were ever used, whatever the pool's size.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._untouched = 0  # ids from here up were never handed out
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._users: dict[int, int] = {}
        self._block_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._users)

    def open(self, lease: Lease, digests: list[bytes], tokens: int) -> bool:
        """Give an empty lease room for `tokens`, starting with the cached run of `digests`."""
        users = self._users
        hits = []
        for digest in digests:
            block = self._block_of.get(digest)
            if block is None:
                break
            hits.append(block)
        shared = sum(block in users for block in hits)
        if -(-tokens // BLOCK_TOKENS) - shared > self.size - len(users):
            return False
        for block in hits:
            users[block] = users.get(block, 0) + 1
            self._idle.pop(block, None)
        lease.blocks, lease.published = hits, len(hits)
        lease.computed = lease.room = len(hits) * BLOCK_TOKENS
        return self.grow(lease, tokens)

    def grow(self, lease: Lease, tokens: int) -> bool:
        """Make room for `tokens` in all. Changes nothing if the pool cannot."""
        needed = -(-(tokens - lease.room) // BLOCK_TOKENS)
        if needed > self.size - len(self._users):
            return False
        for _ in range(needed):
            if self._empty:
                block = self._empty.pop()
            elif self._untouched < self.size:
                block = self._untouched
                self._untouched += 1
            else:
                block, _ = self._idle.popitem(last=False)
                del self._block_of[self._digest_of.pop(block)]
            self._users[block] = 1
            lease.blocks.append(block)
        lease.room = len(lease.blocks) * BLOCK_TOKENS
        return True

    def publish(self, lease: Lease, digests: list[bytes]) -> None:
        """Cache the lease's leading blocks, which must be full of committed tokens."""
        count = min(len(digests), len(lease.blocks))
        for index in range(lease.published, count):
            if digests[index] not in self._block_of:
                self._block_of[digests[index]] = lease.blocks[index]
                self._digest_of[lease.blocks[index]] = digests[index]
        lease.published = max(lease.published, count)

    def release(self, lease: Lease) -> None:
        # Last block first, so that a prefix outlives what follows it.
        for block in reversed(lease.blocks):
            if self._users[block] > 1:
                self._users[block] -= 1
                continue
            del self._users[block]
            if block in self._digest_of:
                self._idle[block] = None
            else:
                self._empty.append(block)
        lease.blocks = []
        lease.room = lease.computed = lease.published = 0

    def forget(self) -> None:
        """Empty the prefix cache."""
        self._empty += self._idle
        self._idle.clear()
        self._block_of.clear()
        self._digest_of.clear()

    def check(self, leases: list[Lease]) -> None:
        """Assert that `leases` account for every block in use, and that none is lost or doubled."""
        held: dict[int, int] = {}
        for lease in leases:
            for block in lease.blocks:
                held[block] = held.get(block, 0) + 1
        assert held == self._users
        assert sorted([*held, *self._idle, *self._empty]) == list(range(self._untouched))
        assert self._untouched <= self.size
