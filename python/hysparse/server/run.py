"""Starting and stopping the server."""

import logging
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import uvicorn

from hysparse import Engine, EngineOptions
from hysparse.server.app import create_app
from hysparse.server.exchange import Shared
from hysparse.server.metrics import Metrics
from hysparse.server.options import ServerOptions
from hysparse.server.service import Service

_PREPARING_THREADS = 32  # beside one for each generation, so that a full queue still answers at once
_KEEP_ALIVE_SECONDS = 120  # longer than clients keep a connection, so that it is they who close it
_REUSE = {
    "off": "off",
    "prefix": "prefixes only, so an edit recomputes all that follows it",
    "full": "full, so an edit recomputes only what it changes",
}


def run(engine_options: EngineOptions, options: ServerOptions) -> None:
    """Serves until SIGTERM or Ctrl-C, then lets the requests under way finish."""
    threads = engine_options.max_batch + engine_options.max_queue + _PREPARING_THREADS
    # The engine closes first, which ends every job that a worker still waits for.
    with _listen(options) as listener, ThreadPoolExecutor(max(threads, 1)) as workers, Engine(engine_options) as engine:
        service = Service(engine)
        config = uvicorn.Config(
            create_app(Shared(service, options, Metrics(engine), workers)),
            log_level="warning",
            access_log=False,
            lifespan="off",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=options.drain_timeout,
        )
        server = uvicorn.Server(config)
        for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises it again after draining, before we have closed
            signal.signal(number, server.handle_exit)
        logging.basicConfig(format="%(asctime)s %(message)s")
        logging.getLogger("hysparse").setLevel(logging.INFO)
        print(_greeting(service, listener), file=sys.stderr, flush=True)
        server.run([listener])


def _listen(options: ServerOptions) -> socket.socket:
    """Comes before loading the model, so that a port in use fails at once."""
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    listener = socket.create_server((options.host, options.port), family=family)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def _greeting(service: Service, listener: socket.socket) -> str:
    info, dialect = service.engine.info, service.dialect
    host, port = listener.getsockname()[:2]
    tools = dialect.calls.name
    if not dialect.has_tools:
        tools = f"not in the chat template, so the system prompt asks for {tools}, which the model may not know"
    return "\n".join(
        [
            f"Model: {service.model_name} on {info.device_name}, {info.dtype.name}",
            f"Cache: {info.cache_capacity:,} tokens; "
            f"contexts of {service.max_prompt:,} that fit at once: {info.cache_capacity // service.max_prompt:,}",
            f"Reuse: {_REUSE[info.reuse.name]}",
            f"Tools: {tools}",
            f"Listening on http://{f'[{host}]' if ':' in host else host}:{port}",
        ]
    )
