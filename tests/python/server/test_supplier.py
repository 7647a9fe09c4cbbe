import asyncio
from array import array
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from hysparse.cluster import supplier


def test_pages_are_counted_before_they_can_end_the_reply(monkeypatch):
    async def call(_method, _patience, tokens, first):
        yield range(first, len(tokens)), memoryview(b"")

    monkeypatch.setattr(supplier, "call", call)
    counted = []
    with ThreadPoolExecutor(1) as threads:
        pages = supplier.PageSupplier(SimpleNamespace(prefill=None), 1, None, threads)
        stream = SimpleNamespace(
            missing=lambda _: [range(3000)],
            supply=lambda *_: counted.append(pages.gauges["received_tokens"]),
            stop_waiting=lambda: None,
        )
        asyncio.run(pages.supply(stream, array("i", range(3000))))
    assert counted == [3000]
