"""The routes."""

import time
from collections.abc import Awaitable, Callable
from datetime import datetime, timezone
from pathlib import Path

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from hysparse.server.agents import CODEX_CATALOG_PATH, codex_catalog
from hysparse.server.endpoints import ENDPOINTS, Endpoint
from hysparse.server.errors import ApiError
from hysparse.server.exchange import Exchange, Shared, error_response
from hysparse.server.guard import BrowserGuard, tenant_of
from hysparse.server.json_text import Json

_PAGE = Path(__file__).with_name("page")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
# The page runs only its own scripts, and reaches only this server.
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def create_app(shared: Shared) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.include_router(_keyed_routes(shared))
    origins = shared.options.allowed_origins
    app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    app.add_middleware(BrowserGuard, shared.options)

    files = {file.name: file for file in _PAGE.iterdir() if file.suffix in _MEDIA_TYPES}

    @app.api_route("/", methods=["GET", "HEAD"])
    @app.get("/page/{name}")
    def page(request: Request) -> Response:
        """It needs no key: it holds nothing but itself, and asks for one."""
        if not (file := files.get(request.path_params.get("name", "index.html"))):
            raise ApiError("Not Found", 404)
        return Response(file.read_bytes(), headers=_PAGE_HEADERS, media_type=_MEDIA_TYPES[file.suffix])

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @app.exception_handler(ApiError)
    async def refused(request: Request, error: ApiError) -> Response:
        return error_response(request, error)

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        return error_response(request, ApiError(error.detail, error.status_code))

    return app


def _keyed_routes(shared: Shared) -> APIRouter:
    started = int(time.time())

    async def check_key(request: Request) -> None:
        request.state.tenant = tenant_of(request, shared.options.api_keys)

    def handler(endpoint: Endpoint) -> Callable[[Request], Awaitable[Response]]:
        async def handle(request: Request) -> Response:
            return Exchange(shared, endpoint, request, request.state.tenant)

        return handle

    router = APIRouter(dependencies=[Depends(check_key)])
    for path, endpoint in ENDPOINTS.items():
        router.post(path)(handler(endpoint))

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        """Has the fields of both protocols."""
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "hysparse",
            "type": "model",
            "lifecycle": "active",
            "display_name": shared.service.model_name,
            "created_at": datetime.fromtimestamp(started, timezone.utc).isoformat(),
            "max_input_tokens": shared.service.max_prompt,
        }

    @router.get("/v1/models")
    async def models() -> Json:
        name = shared.service.model_name
        return {"object": "list", "data": [await model(name)], "has_more": False, "first_id": name, "last_id": name}

    @router.get("/activity")
    async def activity(request: Request) -> Json:
        return {"reuse": shared.runner.facts.reuse, "requests": shared.activity.seen_by(request.state.tenant)}

    @router.get(CODEX_CATALOG_PATH)
    async def catalog() -> Json:
        return codex_catalog(shared.service.max_prompt)

    @router.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(shared.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router
