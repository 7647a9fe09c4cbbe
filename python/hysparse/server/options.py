"""The server's own settings."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ServerOptions:
    host: str
    port: int
    api_key: str | None
    max_body: int  # bytes
    heartbeat: float  # seconds
    drain_timeout: int  # seconds
