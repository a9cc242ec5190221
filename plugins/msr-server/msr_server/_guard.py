"""What a request must pass before a route reads it: where it comes from, its key and its size."""

import asyncio
import hashlib
import hmac
import ipaddress
from urllib.parse import unquote, urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from msr_server import _limits
from msr_server._errors import ApiError, quoted
from msr_server._models import TRANSCRIPTIONS, TRANSLATIONS
from msr_server._origins import ANY
from msr_server._shutdown import Shutdown

#: A page cannot set a socket's headers, so OpenAI's clients put the key in a subprotocol.
_KEY_PROTOCOL = "openai-insecure-api-key."


class Guard:
    def __init__(
        self, app: ASGIApp, *, keyless: bool, loopback: bool, origins: frozenset[str], shutdown: Shutdown
    ) -> None:
        self._shutdown = shutdown
        self._app, self._keyless, self._loopback, self._origins = app, keyless, loopback, origins
        self._for_allowed_pages = CORSMiddleware(
            self._guarded,
            allow_origins=sorted(origins),
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["Retry-After"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        elif self._allows(Headers(scope=scope).get("origin")):
            await self._for_allowed_pages(scope, receive, send)
        else:
            await self._guarded(scope, receive, send)

    def _allows(self, origin: str | None) -> bool:
        return origin is not None and (origin in self._origins or ANY in self._origins)

    async def _guarded(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._check(scope)
        except ApiError as error:
            await error.response()(scope, receive, send)
            return
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        with self._shutdown.hold():
            await self._app(scope, _LimitedBody(scope, receive), send)

    def _check(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        host, origin, length = headers.get("host", ""), headers.get("origin"), headers.get("content-length")
        # Without a key, any site that the user visits could post here, or rebind its name to this address.
        if self._keyless and self._loopback and not _is_loopback(host):
            cause = f"the host name {quoted(host)} is not a loopback one"
            raise ApiError(f"{cause}; the server allows that only when it has an --api-key", status=403)
        foreign = origin is not None and origin.partition("://")[2].lower() != host.lower()
        # A browser hides an HTTP answer from a page that was not allowed, but it hides nothing on a socket.
        must_be_allowed = self._keyless or scope["type"] == "websocket" or scope["method"] == "OPTIONS"
        if foreign and must_be_allowed and not self._allows(origin):
            cause = f"the request comes from a page at {quoted(origin)}"
            raise ApiError(f"{cause}; the server allows that only if --allow-origin names it", status=403)
        if length is not None and scope["type"] == "http" and int(length) > _most_bytes(scope):
            raise _too_large(_most_bytes(scope))


class KeyCheck:
    """A dependency of every /v1 route, of /metrics, and of every route that a plugin adds."""

    def __init__(self, key: str) -> None:
        if not key:
            raise ValueError("an API key cannot be empty")
        self._digest = _digest(key)

    async def __call__(self, connection: HTTPConnection) -> None:
        if not any(hmac.compare_digest(_digest(key), self._digest) for key in _keys(connection)):
            or_else = f", or as the subprotocol {_KEY_PROTOCOL}KEY" * (connection.scope["type"] != "http")
            raise ApiError(
                f"the API key is missing or wrong; send it as 'Authorization: Bearer KEY'{or_else}",
                status=401,
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )


def _keys(connection: HTTPConnection) -> list[str]:
    scheme, _, key = connection.headers.get("authorization", "").partition(" ")
    keys = [key.strip()] if scheme.lower() == "bearer" else []
    for protocol in connection.scope.get("subprotocols", ()):
        if protocol.startswith(_KEY_PROTOCOL):
            # A subprotocol cannot hold characters such as / and =, so a page may percent-encode the key.
            return [*keys, key := protocol.removeprefix(_KEY_PROTOCOL), unquote(key)]
    return keys


def _digest(key: str) -> bytes:
    """Digests have one length, so that the comparison's time does not give away the key's."""
    return hashlib.sha256(key.encode()).digest()


class _LimitedBody:
    """Counts the body as it arrives, since a chunked one states no length."""

    def __init__(self, scope: Scope, receive: Receive) -> None:
        self._receive, self._most, self._size, self._more = receive, _most_bytes(scope), 0, True

    async def __call__(self) -> Message:
        try:
            async with asyncio.timeout(_limits.STALL_SECONDS if self._more else None):
                message = await self._receive()
        except TimeoutError:
            text = f"no more of the body arrived for {_limits.STALL_SECONDS:g} s"
            raise ApiError(text, status=408, headers={"Connection": "close"}) from None
        self._more = message.get("more_body", False)
        self._size += len(message.get("body", b""))
        if self._size > self._most:
            raise _too_large(self._most)
        return message


def _is_loopback(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def _most_bytes(scope: Scope) -> int:
    is_upload = scope["path"].endswith((TRANSCRIPTIONS, TRANSLATIONS))
    return _limits.UPLOAD_BYTES if is_upload else _limits.BODY_BYTES


def _too_large(most: int) -> ApiError:
    text = f"the body is larger than the limit of {most >> 20} MiB"
    return ApiError(text, status=413, code="request_too_large")
