"""Limits on request bodies: the size of each, their total size in memory, and how long one may stall."""

import asyncio
import contextlib

from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 100_000_000
MAX_BUFFERED_BYTES = 2_000_000_000  # Received bytes of all unanswered requests.
BODY_TIMEOUT_SECONDS = 30  # Between two chunks.
DRAIN_TIMEOUT_SECONDS = 5
BODY_TOO_LARGE = (
    f"The body exceeds the limit of {MAX_BODY_BYTES // 10**6} MB. Send a smaller file, such as a JPEG."
)


def create_overload_error(cause: str) -> HTTPException:
    return HTTPException(503, f"The server is busy: {cause}. Try again in a moment.", {"Retry-After": "1"})


class BodyLimitMiddleware:
    """Enforces the limits above. A slow upload is charged only for the bytes received, so it blocks nobody."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = RequestBodyLimitMiddleware(app, MAX_BODY_BYTES)
        self._buffered_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        received_bytes, is_body_complete, is_too_large = 0, False, False

        async def receive_with_limits() -> Message:
            nonlocal received_bytes, is_body_complete
            try:
                async with asyncio.timeout(None if is_body_complete else BODY_TIMEOUT_SECONDS):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(408, f"The request body stalled for {BODY_TIMEOUT_SECONDS} s.") from None
            chunk_size, is_body_complete = len(message.get("body", b"")), not message.get("more_body")
            received_bytes += chunk_size
            self._buffered_bytes += chunk_size
            if chunk_size and self._buffered_bytes > MAX_BUFFERED_BYTES:
                raise create_overload_error(f"it holds {MAX_BUFFERED_BYTES // 10**9} GB of uploads")
            return message

        async def send_unless_too_large(message: Message) -> None:
            nonlocal is_too_large
            is_too_large = is_too_large or message.get("status") == 413
            if not is_too_large:
                await send(message)

        try:
            await self._app(scope, receive_with_limits, send_unless_too_large)
        finally:
            self._buffered_bytes -= received_bytes
        if is_too_large:  # Starlette's own 413 is plain text, and names neither the limit nor a remedy.
            await _send_too_large(send, None if is_body_complete else receive)


async def _send_too_large(send: Send, receive: Receive | None) -> None:
    """Sends a 413, then drains `receive`: many clients read the response only after sending the full body."""
    response = JSONResponse({"detail": BODY_TOO_LARGE}, 413)
    await send({"type": "http.response.start", "status": 413, "headers": response.raw_headers})
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(DRAIN_TIMEOUT_SECONDS):
            while receive and (await receive()).get("more_body"):
                pass
    await send({"type": "http.response.body"})
