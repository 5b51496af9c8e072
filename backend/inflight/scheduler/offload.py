"""A second level of the prefix cache, in host memory."""

from inflight.scheduler.blocks import BlockPool


class HostCache:
    """Takes cached blocks as the device's pool evicts them, and lists the copies that the next step must make."""

    def __init__(self, size: int) -> None:
        self.pool = BlockPool(size)
        self._offloads: dict[int, int] = {}  # by host block, so that a later eviction into it replaces an earlier one
        self._onboards: list[tuple[int, int]] = []

    def offload(self, block: int, key: bytes) -> None:
        if self.pool.free and not self.pool.match([key]):
            (host_block,) = self.pool.allocate(1)
            self.pool.publish(host_block, key)
            self.pool.release([host_block])
            self._offloads[host_block] = block

    def onboard(self, blocks: list[int], host_blocks: list[int]) -> None:
        """The caller has shared `host_blocks`, which keeps them until the copies are taken."""
        self._onboards += zip(blocks, host_blocks, strict=True)

    def take_copies(self) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
        offloads, onboards = [(block, host) for host, block in self._offloads.items()], self._onboards
        self._offloads, self._onboards = {}, []
        self.pool.release([host for _, host in onboards])
        return offloads, onboards
