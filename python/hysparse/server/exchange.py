"""One POST, from its body to the last byte of its reply."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, replace

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from hysparse.server import json_text
from hysparse.server.activity import Activity, Entry
from hysparse.server.endpoints import Endpoint, Work
from hysparse.server.errors import ApiError, as_api_error
from hysparse.server.events import Event, Finished, Progress
from hysparse.server.json_text import Json
from hysparse.server.metrics import Metrics
from hysparse.server.options import ServerOptions
from hysparse.server.protocols import messages, openai
from hysparse.server.protocols.writer import Writer
from hysparse.server.runner import Runner
from hysparse.server.service import Order, Service

_News = tuple[int, list[Event]] | Exception | None  # a choice's events, the end, or a silence

_HUNG_UP = 499
_TURN = 0.02  # seconds for which one exchange may keep the event loop
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


@dataclass(frozen=True)
class Shared:
    """What all exchanges use."""

    service: Service
    runner: Runner
    options: ServerOptions
    metrics: Metrics
    workers: Executor
    activity: Activity


def error_response(request: Request, error: ApiError) -> Response:
    anthropic = request.scope["path"].startswith("/v1/messages") or "anthropic-version" in request.headers
    body = (messages if anthropic else openai).error_body(error)
    return JSONResponse(body, error.status, {"retry-after": "1"} if error.status == 429 else None)


async def _in_turns(texts: Iterable[str]) -> AsyncIterator[str]:
    """Joins as many as are made in one turn, and lets others run in between."""
    made, deadline = [], time.monotonic() + _TURN
    for text in texts:
        made.append(text)
        if time.monotonic() > deadline:
            yield "".join(made)
            await asyncio.sleep(0)
            made, deadline = [], time.monotonic() + _TURN
    if made:
        yield "".join(made)


class Exchange(Response):
    def __init__(self, shared: Shared, endpoint: Endpoint, request: Request, tenant: str) -> None:
        super().__init__()
        self._tenant = tenant
        self._shared = shared
        self._endpoint = endpoint
        self._request = request
        self._loop = asyncio.get_running_loop()
        self._inbox: asyncio.Queue[_News] = asyncio.Queue()
        self._ends: list[Finished] = []
        self._entries: list[Entry] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrival = time.monotonic()
        try:
            status = await self._answer(scope, receive, send)
        except ClientDisconnect:
            status = _HUNG_UP
        except Exception as failure:
            error = as_api_error(failure)
            await error_response(self._request, error)(scope, receive, send)
            status = error.status
        for entry in self._entries:
            entry.state = {200: "done", _HUNG_UP: "hung up"}.get(status, "failed")
        generations = [entry.progress for entry in self._entries]
        self._shared.metrics.record(scope["path"], status, time.monotonic() - arrival, generations)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> int:
        work = await self._loop.run_in_executor(self._shared.workers, self._begin, await self._body())
        if not isinstance(work, Work):
            await JSONResponse(work)(scope, receive, send)
            return 200
        tasks = [asyncio.create_task(self._watch_client(receive))]
        try:
            for choice, order in enumerate(work.orders):
                own = replace(order.settings, cache_salt=self._tenant + order.settings.cache_salt)
                client = self._request.headers.get("user-agent", "")
                self._entries.append(self._shared.activity.begin(self._tenant, scope["path"], client, order))
                tasks.append(asyncio.create_task(self._forward(choice, replace(order, settings=own), work.streamed)))
            await self._acceptance(len(work.orders))
            if work.streamed:
                return await self._stream(work, send)
            while len(self._ends) < len(work.orders):
                async for _ in _in_turns("" for _ in self._write(work.writer, await self._news())):
                    pass
            reply: Response
            if work.orders[0].settings.top_logprobs is None:
                reply = JSONResponse(work.writer.reply())
            else:
                body = await self._loop.run_in_executor(
                    self._shared.workers, json_text.dumps_gently, work.writer.reply()
                )
                reply = Response(body, media_type=JSONResponse.media_type)
            await reply(scope, receive, send)
            return 200
        finally:
            for task in tasks:
                task.cancel()

    async def _body(self) -> bytearray:
        limit = self._shared.options.max_body
        too_large = ApiError(f"the body is larger than {limit} bytes", 413)
        if int(self._request.headers.get("content-length", 0)) > limit:
            raise too_large
        body = bytearray()
        async for chunk in self._request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
        return body

    def _begin(self, body: bytearray) -> Work | Json:
        try:
            json_text.check_size(body, max(json_text.MAX_NUMBERS, self._shared.service.max_prompt))
            text = body.decode("utf-8-sig")
            body.clear()
            data = json_text.loads(text)
            del text
        except ValueError as error:
            raise ApiError(f"the body is not acceptable JSON: {error}") from None
        return self._endpoint(self._shared.service, data)

    async def _watch_client(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._inbox.put_nowait(ClientDisconnect())

    async def _forward(self, choice: int, order: Order, streamed: bool) -> None:
        try:
            async with contextlib.aclosing(self._shared.runner.run(order, streamed)) as news:
                async for events in news:
                    for event in events:
                        if isinstance(progress := event.usage if isinstance(event, Finished) else event, Progress):
                            self._shared.activity.update(self._entries[choice], order, progress)
                    self._inbox.put_nowait((choice, events))
        except Exception as error:
            self._inbox.put_nowait(as_api_error(error))

    async def _acceptance(self, orders: int) -> None:
        """Waits until none of them can be refused, so that a refusal has its own status even for a stream."""
        early: list[_News] = []
        while orders:
            news = await self._news()
            if isinstance(news, Exception):
                raise news
            if news and news[1]:
                early.append(news)
            else:
                orders -= 1
        early += [self._inbox.get_nowait() for _ in range(self._inbox.qsize())]
        for news in early:
            self._inbox.put_nowait(news)

    async def _news(self) -> _News:
        try:
            return await self._inbox.get()
        except asyncio.CancelledError:  # the time for draining is over
            return ApiError("the server is shutting down", 503)

    def _write(self, writer: Writer, news: _News) -> Iterator[Json]:
        if news is None:
            yield from writer.heartbeat()
            return
        if isinstance(news, Exception):
            raise news
        choice, events = news
        for event in events:
            if isinstance(event, Finished):
                self._ends.append(event)
            yield from writer.write(choice, event)

    async def _stream(self, work: Work, send: Send) -> int:
        writer, interval = work.writer, self._shared.options.heartbeat
        last_sent = self._loop.time()

        async def emit(items: Iterable[Json], last: bool = False) -> None:
            nonlocal last_sent
            async for text in _in_turns(map(writer.frame, items)):
                await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
                last_sent = self._loop.time()
            if last:
                await send({"type": "http.response.body", "body": writer.trailer.encode()})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            await emit(writer.open())
            while len(self._ends) < len(work.orders):
                timer = self._loop.call_at(last_sent + interval, self._inbox.put_nowait, None)
                news = await self._news()
                timer.cancel()
                await emit(self._write(writer, news))
        except ClientDisconnect:
            return _HUNG_UP
        except Exception as failure:
            error = as_api_error(failure)
            await emit(writer.fail(error), last=True)
            return error.status
        await emit(writer.close(), last=True)
        return 200
