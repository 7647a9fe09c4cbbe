"""The routes."""

import time
from collections.abc import Awaitable, Callable
from datetime import datetime, timezone

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from hysparse.server.endpoints import ENDPOINTS, Endpoint
from hysparse.server.errors import ApiError
from hysparse.server.exchange import Exchange, Shared, error_response
from hysparse.server.guard import BrowserGuard, tenant_of
from hysparse.server.json_text import Json


def create_app(shared: Shared) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.include_router(_keyed_routes(shared))
    origins = shared.options.allowed_origins
    app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    app.add_middleware(BrowserGuard, shared.options)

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

    @router.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(shared.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router
