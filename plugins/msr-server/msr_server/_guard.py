"""What a request must pass before a route reads it: where it comes from, its key and its size."""

import asyncio
import hashlib
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from msr_server import _limits
from msr_server._errors import ApiError, quoted


class Guard:
    def __init__(self, app: ASGIApp, *, keyless: bool, loopback: bool) -> None:
        self._app, self._keyless, self._loopback = app, keyless, loopback

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        try:
            self._check(Headers(scope=scope))
        except ApiError as error:
            await error.response()(scope, receive, send)
        else:
            await self._app(scope, _LimitedBody(receive), send)

    def _check(self, headers: Headers) -> None:
        host, origin, length = headers.get("host", ""), headers.get("origin"), headers.get("content-length")
        # Without a key, any site that the user visits could post here, or rebind its name to this address.
        if self._keyless and self._loopback and not _is_loopback(host):
            raise _forbidden(f"the host name {quoted(host)} is not a loopback one")
        if self._keyless and origin is not None and origin.partition("://")[2].lower() != host.lower():
            raise _forbidden(f"the request comes from a page at {quoted(origin)}")
        if length is not None and int(length) > _limits.BODY_BYTES:
            raise _too_large()


class KeyCheck:
    """A dependency of every /v1 route."""

    def __init__(self, key: str) -> None:
        if not key:
            raise ValueError("an API key cannot be empty")
        self._digest = _digest(key)

    async def __call__(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if not (hmac.compare_digest(_digest(key.strip()), self._digest) and scheme.lower() == "bearer"):
            raise ApiError(
                "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'",
                status=401,
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )


def _digest(key: str) -> bytes:
    """Digests have one length, so that the comparison's time does not give away the key's."""
    return hashlib.sha256(key.encode()).digest()


class _LimitedBody:
    """Counts the body as it arrives, since a chunked one states no length."""

    def __init__(self, receive: Receive) -> None:
        self._receive, self._size, self._more = receive, 0, True

    async def __call__(self) -> Message:
        try:
            async with asyncio.timeout(_limits.STALL_SECONDS if self._more else None):
                message = await self._receive()
        except TimeoutError:
            text = f"no more of the body arrived for {_limits.STALL_SECONDS:g} s"
            raise ApiError(text, status=408, headers={"Connection": "close"}) from None
        self._more = message.get("more_body", False)
        self._size += len(message.get("body", b""))
        if self._size > _limits.BODY_BYTES:
            raise _too_large()
        return message


def _is_loopback(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def _forbidden(cause: str) -> ApiError:
    return ApiError(f"{cause}; the server allows that only when it has an --api-key", status=403)


def _too_large() -> ApiError:
    text = f"the body is larger than the limit of {_limits.BODY_BYTES >> 20} MiB"
    return ApiError(text, status=413, code="request_too_large")
