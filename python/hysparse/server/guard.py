"""Who may ask: web pages that the user merely visits may not, and each key has a cache of its own."""

import hashlib
import ipaddress
import secrets
import socket
from urllib.parse import urlsplit

from fastapi import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from hysparse.server.errors import ApiError
from hysparse.server.exchange import error_response
from hysparse.server.options import ServerOptions


class BrowserGuard:
    """A page can send a simple request to any address, and can point its own name at loopback to read the reply."""

    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self._app = app
        self._origins = options.allowed_origins
        self._names = {_hostname(name) for name in ("localhost", socket.gethostname(), options.host)}
        self._names |= {"*" if name == "*" else _hostname(name) for name in options.allowed_hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (refusal := self._refusal(Request(scope))):
            return await error_response(Request(scope), refusal)(scope, receive, send)
        return await self._app(scope, receive, send)

    def _refusal(self, request: Request) -> ApiError | None:
        host, origin = request.headers.get("host", "localhost"), request.headers.get("origin")
        name = _hostname(host)
        named = bool({name, "*"} & self._names) or name.endswith(".localhost")
        if _is_local(request.scope["server"][0]) and not (named or _is_local(name)):
            return ApiError(f"the host {host!r:.100} is not this server's; --allow-host names a proxy's", 403)
        own_page = (named or _address(name) is not None) and origin in (f"http://{host}", f"https://{host}")
        if origin is not None and not own_page and not {origin, "*"} & set(self._origins):
            return ApiError(f"pages of {origin!r:.100} may not use this server; --allow-origin lets them", 403)
        kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if request.method == "POST" and kind != "application/json":
            return ApiError("the body must be sent with Content-Type: application/json", 415)
        return None


def tenant_of(request: Request, keys: tuple[str, ...]) -> str:
    """What goes before the request's `cache_salt`. It is empty for no key, and for the server's first."""
    headers = request.headers
    offered = {headers.get("x-api-key", ""), headers.get("authorization", "").partition(" ")[2].strip()} - {""}
    given = sorted(each.encode("latin-1") for each in offered)
    if keys:
        given = [key.encode() for key in keys if any(secrets.compare_digest(each, key.encode()) for each in given)][:1]
        if not given:
            raise ApiError("the API key is missing or wrong", 401, "invalid_api_key")
    if not given or (keys and given == [keys[0].encode()]):
        return ""
    return hashlib.sha256(b"\n".join([b"hysparse tenant", *given])).hexdigest()


def _hostname(host: str) -> str:
    try:
        return (urlsplit(host if "//" in host else f"//{host}").hostname or "").removesuffix(".")
    except ValueError:
        return host


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _is_local(name: str) -> bool:
    address = _address(name)
    return address is not None and (address.is_loopback or address.is_unspecified)
