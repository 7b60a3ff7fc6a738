"""The routes."""

import time
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from ep_moe.protocol.fields import CHAT_URL, TEXT_URL
from ep_moe.server.access import check_access
from ep_moe.server.errors import ApiError
from ep_moe.server.service import Service


class _Completions(Response):
    """It reads the body itself, since it must count the bytes as they come, and watch for the client's leaving."""

    def __init__(self, service: Service, url: str) -> None:
        super().__init__()
        self._service, self._url = service, url

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._service.respond(self._url, Request(scope).headers, receive, send)


def make_app(service: Service) -> FastAPI:
    app, name, started = (
        FastAPI(openapi_url=None, redirect_slashes=False),
        service.settings.model_name,
        int(time.time()),
    )

    async def guard(request: Request) -> None:
        check_access(request.headers, service.settings)

    guarded = APIRouter(dependencies=[Depends(guard)])

    def card() -> dict[str, Any]:
        service.check_open()
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "ep-moe",
            "max_model_len": service.max_seq_len,
        }

    @guarded.post(CHAT_URL)
    async def chat_completions() -> Response:
        return _Completions(service, CHAT_URL)

    @guarded.post(TEXT_URL)
    async def completions() -> Response:
        return _Completions(service, TEXT_URL)

    @guarded.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card()]})

    @guarded.get("/v1/models/{wanted:path}")
    async def model(wanted: str) -> Response:
        if wanted != name:
            raise ApiError(404, f"the model is {wanted!r:.80}, but this server has {name!r}", "model_not_found")
        return JSONResponse(card())

    @guarded.get("/metrics")
    async def metrics(request: Request) -> Response:
        service.metrics.show(service.router.stats)
        service.metrics.queued.set(service.router.queued)
        encode, kind = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(service.metrics.registry), headers={"content-type": kind})

    @app.get("/health")
    async def health() -> Response:
        service.check_open()
        return JSONResponse({"status": "ok"})

    @app.exception_handler(ApiError)
    async def refuse(_: Request, error: ApiError) -> Response:
        return JSONResponse(error.body, error.status, error.headers)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path']:.80}"
        return JSONResponse(ApiError(error.status_code, message).body, error.status_code, error.headers)

    app.include_router(guarded)
    return app
