"""The base of both servers: middleware, error responses, `/health` and the shared static files."""

import json
import mimetypes
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.staticfiles import StaticFiles

import mcan_jax
from lesion_io.errors import DataError, UserError
from mcan_jax.prediction_store.prediction_directory import MaskChangedError
from mcan_jax.server.access import AccessMiddleware
from mcan_jax.server.limits import BodyLimitMiddleware

STATIC_DIRECTORY = Path(__file__).parent / "static"
STATUS_CODES = {MaskChangedError: 409, UserError: 400, DataError: 422, OSError: 507, ClientDisconnect: 400}


class AsciiJsonResponse(JSONResponse):
    """Escapes non-ASCII characters, so that it can encode a file name that is not valid UTF-8."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content, separators=(",", ":")).encode()


def create_base_app(*, token: str | None, **fastapi_options: Any) -> FastAPI:
    """Returns an app with `/health` and `/static`. If `token` is set, every request must have it."""
    # FastAPI's documentation pages load scripts from a CDN.
    app = FastAPI(version=mcan_jax.__version__, docs=None, **fastapi_options)
    app.add_middleware(BodyLimitMiddleware)
    app.add_middleware(AccessMiddleware, token=token)
    for error_type in STATUS_CODES:
        app.add_exception_handler(error_type, _render_error)
    app.add_exception_handler(RequestValidationError, _render_validation_error)
    mimetypes.add_type("text/javascript", ".js")  # Some systems map it to text/plain, which browsers block.
    app.mount("/static", StaticFiles(directory=STATIC_DIRECTORY))

    @app.get("/health", summary="Check that the server is up", operation_id="health_health_get")
    async def get_health() -> dict[str, str]:
        """Responds immediately, however many images are pending."""
        return {"status": "ok", "version": mcan_jax.__version__}

    return app


async def _render_error(_: Request, error: Exception) -> AsciiJsonResponse:
    status_code = next(code for error_type, code in STATUS_CODES.items() if isinstance(error, error_type))
    return AsciiJsonResponse({"detail": str(error)}, status_code)


async def _render_validation_error(_: Request, error: Exception) -> AsciiJsonResponse:
    assert isinstance(error, RequestValidationError)
    first_error = error.errors()[0]
    location = ".".join(map(str, first_error["loc"]))
    return AsciiJsonResponse({"detail": f"{location}: {first_error['msg']}."}, 422)
