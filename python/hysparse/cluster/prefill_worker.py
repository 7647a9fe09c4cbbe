"""A process that holds the part of the model that every token passes through."""

import asyncio
from array import array
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from pickle import PickleBuffer

from hysparse import _native
from hysparse.checkpoint import locate
from hysparse.cluster.heap import keep_freed_blocks
from hysparse.cluster.local_ray import keep_worker_local
from hysparse.error import Error
from hysparse.options import EngineOptions


class PrefillWorker:
    """Takes one piece at a time."""

    def __init__(self, options: EngineOptions) -> None:
        keep_worker_local()
        keep_freed_blocks()
        self._prefiller = _native.Prefiller(options.to_native(locate(options)))
        self._thread = ThreadPoolExecutor(1)  # so that a cancelled piece's last block ends before the next begins

    async def weight_bytes(self) -> int:
        return self._prefiller.weight_bytes

    async def prefill(self, tokens: "array[int]", first: int) -> AsyncIterator[tuple[range, PickleBuffer] | Error]:
        """The entries from `first` on, a block at a time. An empty block says that work has begun.

        Ray puts a `PickleBuffer` straight into shared memory, where `bytes` would be copied into the pickle first.
        """
        try:
            await asyncio.wrap_future(self._thread.submit(self._prefiller.begin, tokens, first))
            coming = self._thread.submit(self._prefiller.next)
            yield range(first, first), PickleBuffer(b"")
            while pages := await asyncio.wrap_future(coming):
                coming = self._thread.submit(self._prefiller.next)
                yield range(pages.positions.first, pages.positions.end), PickleBuffer(pages.data)
        except Error as error:
            yield error
