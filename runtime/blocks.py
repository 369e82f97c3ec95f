"""This module allocates paged KV blocks and keeps the prefix cache. It deals only in block ids."""

from collections import OrderedDict

from runtime.limits import BLOCK_TOKENS


class BlockTable:
    """A block table lists the blocks that one request holds in one pool."""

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
        self._hash_of: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._users)

    @property
    def ever_used(self) -> int:
        """The blocks from this id up have never been handed out."""
        return self._untouched

    def open(self, block_table: BlockTable, block_hashes: list[bytes], tokens: int) -> bool:
        """Give an empty block table room for `tokens`, or return False if the pool cannot.

        The table starts with the longest run of `block_hashes` that is in the prefix cache.
        """
        users = self._users
        hits = []
        for block_hash in block_hashes:
            block = self._block_of.get(block_hash)
            if block is None:
                break
            hits.append(block)
        shared = sum(block in users for block in hits)
        if -(-tokens // BLOCK_TOKENS) - shared > self.size - len(users):
            return False
        for block in hits:
            users[block] = users.get(block, 0) + 1
            self._idle.pop(block, None)
        block_table.blocks, block_table.published = hits, len(hits)
        block_table.computed = block_table.room = len(hits) * BLOCK_TOKENS
        return self.grow(block_table, tokens)

    def grow(self, block_table: BlockTable, tokens: int) -> bool:
        """Make room for `tokens` in all, or return False and change nothing."""
        needed = -(-(tokens - block_table.room) // BLOCK_TOKENS)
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
                del self._block_of[self._hash_of.pop(block)]
            self._users[block] = 1
            block_table.blocks.append(block)
        block_table.room = len(block_table.blocks) * BLOCK_TOKENS
        return True

    def publish(self, block_table: BlockTable, block_hashes: list[bytes]) -> None:
        """Cache the table's leading blocks, which must be full of committed tokens."""
        count = min(len(block_hashes), len(block_table.blocks))
        for index in range(block_table.published, count):
            if block_hashes[index] not in self._block_of:
                self._block_of[block_hashes[index]] = block_table.blocks[index]
                self._hash_of[block_table.blocks[index]] = block_hashes[index]
        block_table.published = max(block_table.published, count)

    def release(self, block_table: BlockTable) -> None:
        # Last block first, so that a prefix outlives what follows it.
        for block in reversed(block_table.blocks):
            if self._users[block] > 1:
                self._users[block] -= 1
                continue
            del self._users[block]
            if block in self._hash_of:
                self._idle[block] = None
            else:
                self._empty.append(block)
        block_table.blocks = []
        block_table.room = block_table.computed = block_table.published = 0

    def reset(self) -> None:
        """Empty the prefix cache."""
        self._empty += self._idle
        self._idle.clear()
        self._block_of.clear()
        self._hash_of.clear()

    def check(self, block_tables: list[BlockTable]) -> None:
        """Assert that these tables account for every block in use, and that none is lost."""
        held: dict[int, int] = {}
        for block_table in block_tables:
            for block in block_table.blocks:
                held[block] = held.get(block, 0) + 1
        assert held == self._users
        assert sorted([*held, *self._idle, *self._empty]) == list(range(self._untouched))
        assert self._untouched <= self.size
