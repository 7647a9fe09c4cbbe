"""Starts a server on loopback and keeps it busy. Shared by the server's benchmarks."""

import contextlib
import http.client
import json
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

HYSPARSE_SERVE = [sys.executable, "-m", "hysparse", "serve"]
HOST = "127.0.0.1"


@dataclass
class Server:
    pid: int
    port: int

    def send_all(self, requests: Iterable[tuple[str, Any]], clients: int) -> list[tuple[int, bytes]]:
        """Each client keeps one connection, and sends its next request when the last is answered."""
        own = threading.local()

        def send(request: tuple[str, Any]) -> tuple[int, bytes]:
            own.connection.request("POST", request[0], json.dumps(request[1]), {"content-type": "application/json"})
            response = own.connection.getresponse()
            return response.status, response.read()

        with contextlib.ExitStack() as connections:

            def connect() -> None:
                own.connection = http.client.HTTPConnection(HOST, self.port, timeout=300)
                connections.callback(own.connection.close)

            with ThreadPoolExecutor(clients, initializer=connect) as pool:
                return list(pool.map(send, requests))

    def is_healthy(self) -> bool:
        with contextlib.closing(http.client.HTTPConnection(HOST, self.port, timeout=300)) as connection:
            try:
                connection.request("GET", "/health")
                return connection.getresponse().status == 200
            except OSError:
                return False


@contextlib.contextmanager
def serving(command: list[str]) -> Iterator[Server]:
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([*command, "--host", HOST, "--port", str(port)], stdout=log, stderr=log)
        try:
            server = Server(process.pid, port)
            while not server.is_healthy():
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(log.read())
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()  # so that a cluster takes its Ray along
            process.wait()
