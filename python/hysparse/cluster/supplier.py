"""A replica's side of prefill elsewhere."""

import asyncio
import contextlib
import logging
from array import array
from concurrent.futures import Executor
from typing import Any

from ray.serve.handle import DeploymentHandle

from hysparse import Error, Stream
from hysparse.cluster.calls import ATTEMPTS, NoWorkerError, WorkerLostError, call
from hysparse.cluster.pieces import pieces_of

_PATIENCE = 30  # seconds for a free worker
_POLL = 1  # second


class PageSupplier:
    """Brings a request the pages that it lacks. Whatever fails, the engine computes the rest itself."""

    def __init__(self, workers: DeploymentHandle[Any], count: int, overlap: int | None, threads: Executor) -> None:
        self.gauges = {"received_tokens": 0, "lost_pieces": 0, "refused_pieces": 0}
        self._prefill = workers.prefill
        self._count = count
        self._overlap = overlap
        self._threads = threads

    async def supply(self, stream: Stream, prompt: "array[int]") -> None:
        try:
            loop, gaps = asyncio.get_running_loop(), None
            while gaps is None:
                gaps = await loop.run_in_executor(self._threads, stream.missing, _POLL)
            pieces = iter(pieces_of(gaps, self._overlap, self._count))

            async def take_turns() -> None:
                for piece in pieces:
                    if not await self._bring(stream, prompt, piece):
                        return

            await asyncio.gather(*(take_turns() for _ in range(self._count)))
        finally:
            stream.stop_waiting()

    async def _bring(self, stream: Stream, prompt: "array[int]", piece: range) -> bool:
        """After a worker's death, another goes on from the last block that arrived."""
        first = piece.start
        for _ in range(ATTEMPTS):
            try:
                async with contextlib.aclosing(call(self._prefill, _PATIENCE, prompt[: piece.stop], first)) as blocks:
                    async for positions, pages in blocks:
                        if positions:
                            await self._hand_over(stream, positions, pages)
                        first = positions.stop
            except WorkerLostError:
                self.gauges["lost_pieces"] += 1
            except NoWorkerError:
                break
            except Error as error:
                self.gauges["refused_pieces"] += 1
                logging.getLogger("ray.serve").warning("prefilling here instead: %s", error)
                break
            if first == piece.stop:
                return True
        return False

    async def _hand_over(self, stream: Stream, positions: range, pages: memoryview) -> None:
        # Counted first: with its last pages the reply can end, and cancel this task before it resumes.
        self.gauges["received_tokens"] += len(positions)
        try:
            await asyncio.get_running_loop().run_in_executor(self._threads, _store, stream, positions.start, pages)
        except Error:
            self.gauges["received_tokens"] -= len(positions)
            raise


def _store(stream: Stream, first: int, pages: memoryview) -> None:
    """Copies and checks on one thread, so that the block stays in that core's cache."""
    stream.supply(first, bytes(pages))
