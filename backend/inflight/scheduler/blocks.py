"""The pool of KV blocks, which is also the prefix cache."""

from collections import OrderedDict
from collections.abc import Callable, Iterable


class BlockPool:
    """Counts each block's users. A full block with a key stays findable after its last user, until it is needed."""

    def __init__(self, size: int, on_evict: Callable[[int, bytes], None] | None = None) -> None:
        self.size = size
        self._on_evict = on_evict
        self.users = [0] * size
        self._keys: list[bytes | None] = [None] * size
        self._by_key: dict[bytes, int] = {}
        self._empty = list(range(size - 1, -1, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unused, in the order of eviction

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    def allocate(self, count: int) -> list[int]:
        blocks = []
        for _ in range(count):
            if self._empty:
                block = self._empty.pop()
            else:
                block = self._idle.popitem(last=False)[0]
                key = self.forget(block)
                if self._on_evict and key:
                    self._on_evict(block, key)
            self.users[block] = 1
            blocks.append(block)
        return blocks

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the longest run of cached keys from the start."""
        blocks = []
        for key in keys:
            block = self._by_key.get(key)
            if block is None:
                break
            blocks.append(block)
        return blocks

    def share(self, blocks: list[int]) -> None:
        for block in blocks:
            if not self.users[block]:
                del self._idle[block]
            self.users[block] += 1

    def publish(self, block: int, key: bytes) -> None:
        """Makes a full block findable, unless another already holds the same tokens."""
        if self._by_key.setdefault(key, block) == block:
            self._keys[block] = key

    def forget(self, block: int) -> bytes | None:
        """Makes a block that is in use unfindable, and returns the key that it had."""
        key = self._keys[block]
        if key is not None:
            del self._by_key[key]
            self._keys[block] = None
        return key

    def release(self, blocks: list[int]) -> None:
        # Last block first: a prefix is of no use without its start, so the start is evicted last.
        for block in reversed(blocks):
            self.users[block] -= 1
            if self.users[block]:
                continue
            if self._keys[block] is None:
                self._empty.append(block)
            else:
                self._idle[block] = None
