"""Starting and stopping the server."""

import contextlib
import logging
import signal
import socket
import sys
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor

import uvicorn

from hysparse import Engine, EngineOptions, Error
from hysparse.cluster.options import ClusterOptions
from hysparse.server import agents
from hysparse.server.activity import Activity
from hysparse.server.app import create_app
from hysparse.server.engine_runner import EngineRunner
from hysparse.server.exchange import Shared
from hysparse.server.metrics import Metrics
from hysparse.server.options import ServerOptions
from hysparse.server.runner import Runner
from hysparse.server.service import Service

_PREPARING_THREADS = 32  # beside one for each generation, so that a full queue still answers at once
_KEEP_ALIVE_SECONDS = 120  # longer than clients keep a connection, so that it is they who close it
_REUSE = {
    "off": "off",
    "prefix": "prefixes only, so an edit recomputes all that follows it",
    "full": "full, so an edit recomputes only what it changes",
    "splice": "splice, so what survives an edit is kept, approximately",
}


def run(engine_options: EngineOptions, options: ServerOptions, cluster: ClusterOptions | None = None) -> None:
    """Serves until SIGTERM or Ctrl-C, then lets the requests under way finish."""
    threads = engine_options.max_batch + engine_options.max_queue + _PREPARING_THREADS
    # The engine closes first, which ends every job that a worker still waits for.
    with (
        _listen(options) as listener,
        ThreadPoolExecutor(max(threads, 1)) as workers,
        _deploy(engine_options, cluster, listener) if cluster else _load(engine_options, workers) as runner,
    ):
        service = Service(runner.tokenizer, runner.facts.model_name, runner.facts.max_prompt)
        activity = Activity(runner.tokenizer.end_of_turn())
        config = uvicorn.Config(
            create_app(Shared(service, runner, options, Metrics(runner.readings), workers, activity)),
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
        print(_greeting(service, runner, listener, bool(options.api_keys)), file=sys.stderr, flush=True)
        server.run([listener])


@contextlib.contextmanager
def _load(options: EngineOptions, workers: Executor) -> Iterator[Runner]:
    with Engine(options) as engine:
        yield EngineRunner(engine, workers)


def _deploy(
    options: EngineOptions, cluster: ClusterOptions, listener: socket.socket
) -> contextlib.AbstractContextManager[Runner]:
    if options.policy and cluster.prefill_workers:
        raise Error("--policy cannot be combined with --prefill-workers: what it skips depends on the whole request")
    try:
        from hysparse.cluster.deploy import deploy
    except ImportError as error:
        raise Error(f"a cluster needs Ray Serve ({error.name} is missing): pip install 'hysparse[cluster]'") from None
    return deploy(options, cluster, f"hysparse-{socket.gethostname()}-{listener.getsockname()[1]}")


def _listen(options: ServerOptions) -> socket.socket:
    """Comes before loading the model, so that a port in use fails at once."""
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    listener = socket.create_server((options.host, options.port), family=family)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def _greeting(service: Service, runner: Runner, listener: socket.socket, keyed: bool) -> str:
    facts, dialect = runner.facts, service.dialect
    host, port = listener.getsockname()[:2]
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    own_url = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
    tools = dialect.calls.name
    if not dialect.has_tools:
        tools = f"not in the chat template, so the system prompt asks for {tools}, which the model may not know"
    return "\n".join(
        [
            f"Model: {service.model_name} on {facts.device}",
            f"Cache: {facts.cache_capacity:,} tokens; "
            f"contexts of {service.max_prompt:,} that fit at once: {facts.cache_capacity // service.max_prompt:,}",
            f"Reuse: {_REUSE[facts.reuse]}",
            f"Tools: {tools}",
            *runner.notes(),
            *(f"{name}:\n  {line}" for name, line in agents.commands(own_url, service.max_prompt, keyed).items()),
            f"Chat, and see what agents reuse: {own_url}/",
            f"Listening on {url}",
        ]
    )
