"""The server's own settings."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ServerOptions:
    host: str
    port: int
    api_keys: tuple[str, ...]
    max_body: int  # bytes
    heartbeat: float  # seconds
    drain_timeout: int  # seconds
    allowed_origins: tuple[str, ...]
    allowed_hosts: tuple[str, ...]
