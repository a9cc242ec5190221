"""What a request must pass before a route reads it: its origin, its key, its size and room for it."""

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
from msr_server._errors import ApiError, as_api_error, quoted, shutting_down
from msr_server._requests.admission import Admission, Ticket
from msr_server._requests.forms import is_form
from msr_server._requests.models import Models
from msr_server._requests.origins import ANY
from msr_server._shutdown import Shutdown
from msr_server._watching.record import ID_HEADER

#: A page cannot set a socket's headers, so OpenAI's clients put the key in a subprotocol.
_KEY_PROTOCOL = "openai-insecure-api-key."
#: About what a JSON value takes once it is an object.
_VALUE_BYTES = 200


class Guard:
    def __init__(
        self,
        app: ASGIApp,
        *,
        keyless: bool,
        loopback: bool,
        origins: frozenset[str],
        admission: Admission,
        models: Models,
        shutdown: Shutdown,
    ) -> None:
        self._admission, self._models, self._shutdown = admission, models, shutdown
        self._app, self._keyless, self._loopback, self._origins = app, keyless, loopback, origins
        self._for_allowed_pages = CORSMiddleware(
            self._guarded,
            allow_origins=sorted(origins),
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["Retry-After", ID_HEADER],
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
        else:
            with self._models.in_use():
                await (self._counted if scope["type"] == "http" else self._app)(scope, receive, send)

    async def _counted(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serves a request under a ticket, by which a full room or a shutdown can end it with an error."""
        ticket, errors, begun = Ticket(self._admission, scope), list[ApiError](), False

        def interrupt(error: ApiError) -> None:
            if not errors:
                errors.append(error)
                time_left.reschedule(0)

        async def send_on(message: Message) -> None:
            nonlocal begun
            begun = True
            await send(message)

        ticket.interrupt = interrupt
        with self._shutdown.hold(lambda: ticket.interrupt(shutting_down())):
            try:
                async with asyncio.timeout(None) as time_left:
                    await self._app(scope, _CountedBody(scope, receive, ticket), send_on)
            except Exception as error:
                if not (errors and isinstance(error, TimeoutError)):
                    errors.append(as_api_error(error))
                ticket.record.late_status = errors[0].status
            finally:
                ticket.close()
            if errors and not begun:
                await errors[0].response()(scope, receive, send)

    def _check(self, scope: Scope) -> None:
        if self._shutdown.begun.is_set():
            raise shutting_down()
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
        # Whether a form may be that large shows only when its route reads it.
        if length is not None and scope["type"] == "http":
            _check_size(int(length), on_disk=is_form(headers))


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


class _CountedBody:
    """Counts the body as it arrives: a chunked one states no length, and a stalled one may never come."""

    def __init__(self, scope: Scope, receive: Receive, ticket: Ticket) -> None:
        self._receive, self._ticket = receive, ticket
        self._stated = int(Headers(scope=scope).get("content-length", 0))
        self._size, self._values, self._more = 0, 0, True

    async def __call__(self) -> Message:
        if not self._more:
            return await self._receive()
        ticket = self._ticket
        if stated := self._stated:
            # Only a trial, so that a body with no hope is refused before it is sent.
            self._stated = 0
            _check_size(stated, on_disk=ticket.on_disk)
            self._count(stated)
            self._count(-stated)
        try:
            with ticket.waiting_for_client():
                async with asyncio.timeout(_limits.STALL_SECONDS):
                    message = await self._receive()
        except TimeoutError:
            text = f"no more of the body arrived for {_limits.STALL_SECONDS:g} s"
            raise ApiError(text, status=408, headers={"Connection": "close"}) from None
        piece, self._more = message.get("body", b""), message.get("more_body", False)
        self._size += len(piece)
        _check_size(self._size, on_disk=ticket.on_disk)
        # Looking is far quicker than counting, and base64 has none of these.
        marks = b"" if ticket.on_disk else b",[{"
        self._count(len(piece), sum(piece.count(mark) for mark in marks if mark in piece))
        if self._size > _limits.BULKY_BODY_BYTES:
            ticket.bulky = True
            await ticket.admission.pace(len(piece))
        ticket.moved(len(piece))
        return message

    def _count(self, size: int, values: int = 0) -> None:
        rooms = self._ticket.admission
        if self._ticket.on_disk:
            rooms.uploads.add(self._ticket, size)
            return
        self._values += (values := min(values, _limits.JSON_VALUES - self._values))
        # Twice: as text beside what is parsed from it, and then as base64 beside the files in that.
        rooms.bodies.add(self._ticket, 2 * size + _VALUE_BYTES * values)


def _is_loopback(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def _check_size(size: int, *, on_disk: bool) -> None:
    if size > (most := _limits.UPLOAD_BYTES if on_disk else _limits.BODY_BYTES):
        text = f"the body is larger than the limit of {most >> 20} MiB"
        raise ApiError(text, status=413, code="request_too_large")
