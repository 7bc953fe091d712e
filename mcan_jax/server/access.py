"""Access control: same-origin checks on every request, and a bearer token unless the host is loopback."""

import ipaddress
import os
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

TOKEN_VARIABLE = "MCAN_TOKEN"
PAGE_PATHS = ("/", "/docs")  # Cross-site navigation to these is safe: the linking site cannot read them.
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",  # Keeps patients' images out of the browser's disk cache.
}


def is_loopback(host: str) -> bool:
    """Returns whether `host` is a loopback address or "localhost", without a DNS lookup."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def resolve_token(host: str) -> str | None:
    """Returns $MCAN_TOKEN if set, else None for a loopback `host`, else a new random token."""
    return os.environ.get(TOKEN_VARIABLE) or (None if is_loopback(host) else secrets.token_urlsafe(24))


class AccessMiddleware:
    """Rejects cross-site requests, and requests without `token` if it is set. Adds SECURITY_HEADERS."""

    def __init__(self, app: ASGIApp, *, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(SECURITY_HEADERS)
            await send(message)

        response = self._intercept_request(Request(scope)) if scope["type"] == "http" else None
        await (response or self._app)(scope, receive, send_with_headers)

    def _intercept_request(self, request: Request) -> Response | None:
        """Returns an error or redirect response, or None if `request` may reach the app."""
        headers, host = request.headers, request.headers.get("host", "")
        # DNS rebinding makes another site same-origin. It can forge neither a loopback Host nor the token.
        if not self._token and not is_loopback(_parse_hostname(host)):
            return _create_error(403, "The Host header is not a loopback name. Use localhost or 127.0.0.1.")
        is_page_request = request.method == "GET" and request.scope["path"] in PAGE_PATHS
        is_cross_site = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        is_cross_origin = "origin" in headers and headers["origin"].partition("://")[2] != host
        if is_cross_origin or (is_cross_site and not is_page_request):
            return _create_error(403, "Cross-origin requests are not allowed.")
        if not self._token:
            return None

        cookie_name = f"mcan-token-{request.scope['server'][1]}"  # Cookies are scoped by host, not by port.
        if is_page_request and self._matches_token(request.query_params.get("token", "")):
            redirect = RedirectResponse(request.scope["path"], 303)  # Removes the token from the address bar.
            redirect.set_cookie(cookie_name, self._token, httponly=True, samesite="lax")
            return redirect
        bearer_token = headers.get("authorization", "").partition(" ")[2]
        if self._matches_token(bearer_token) or self._matches_token(request.cookies.get(cookie_name, "")):
            return None
        detail = "The token is missing or wrong. Open the link that mcan printed, or send it as a Bearer token."
        return _create_error(401, detail, {"WWW-Authenticate": "Bearer"})

    def _matches_token(self, candidate: str) -> bool:
        return secrets.compare_digest(candidate.encode(), str(self._token).encode())


def _parse_hostname(host_header: str) -> str:
    try:
        return urlsplit(f"//{host_header}").hostname or ""
    except ValueError:
        return ""


def _create_error(status_code: int, detail: str, headers: dict[str, str] | None = None) -> Response:
    return JSONResponse({"detail": detail}, status_code, headers)
