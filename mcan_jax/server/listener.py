"""Binds a listening socket, and serves an app on it with uvicorn."""

import asyncio
import errno
import socket
from typing import override
from urllib.parse import quote

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

from lesion_io.errors import UserError
from mcan_jax.server.access import resolve_token

DEFAULT_HOST = "127.0.0.1"
HEADER_TIMEOUT_SECONDS = 10
SHUTDOWN_TIMEOUT_SECONDS = 10  # For requests in progress at Ctrl-C.


class Listener:
    """A bound socket. Clients can connect immediately, and are served once `serve` is called.

    Args:
        host: The address to bind, or None for loopback.
        port: The port to bind, or 0 for any free one.
        fallback_to_free_port: Whether to bind a free port if `port` is in use.
    """

    def __init__(self, host: str | None, port: int, *, fallback_to_free_port: bool = False) -> None:
        host = host or DEFAULT_HOST
        self.host, self.token = host, resolve_token(host)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self.socket = socket.create_server((host, port), family=family, backlog=1024)
        except OSError as error:
            if not (fallback_to_free_port and error.errno == errno.EADDRINUSE):
                raise UserError(
                    f"Cannot listen on port {port} of {host}: {error.strerror}. Use another --port or --host."
                ) from None
            self.socket = socket.create_server((host, 0), family=family)
        # With Nagle's algorithm, each response body waits 40 ms for the delayed ACK of its headers.
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def format_url(self, path: str = "/") -> str:
        """Returns the URL of `path` for a browser, including the token if there is one."""
        host = socket.gethostname() if self.host in ("0.0.0.0", "::") else self.host
        url_host = f"[{host}]" if ":" in host else host
        query = f"?token={quote(self.token, safe='')}" if self.token else ""
        return f"http://{url_host}:{self.socket.getsockname()[1]}{path}{query}"

    def serve(self, app: FastAPI) -> None:
        """Serves `app` until SIGINT or SIGTERM."""
        create_server(app).run([self.socket])


def create_server(app: FastAPI) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http=_HeaderTimeoutProtocol,
        log_config=None,
        access_log=False,  # URLs may contain the token.
        ws="none",
        proxy_headers=False,
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
    )
    return uvicorn.Server(config)


class _HeaderTimeoutProtocol(H11Protocol):
    """Closes a connection that completes no request header in HEADER_TIMEOUT_SECONDS.

    uvicorn has only a keep-alive timeout, which starts after a response and ends at the next byte.
    """

    _header_timer: asyncio.TimerHandle | None = None

    @override
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_header_timer()

    @override
    def on_response_complete(self) -> None:
        self._start_header_timer()  # First, because the base class may handle a pipelined request.
        super().on_response_complete()

    @override
    def handle_events(self) -> None:
        super().handle_events()
        if self.cycle and not self.cycle.response_complete:
            self._cancel_header_timer()

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_header_timer()
        super().connection_lost(exc)

    def _start_header_timer(self) -> None:
        self._cancel_header_timer()
        self._header_timer = self.loop.call_later(HEADER_TIMEOUT_SECONDS, self.transport.close)

    def _cancel_header_timer(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
