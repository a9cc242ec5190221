"""Who gets a talk, and with which model."""

import contextlib
import reprlib

from fastapi import WebSocket, WebSocketDisconnect

import msr_framework as msr
import msr_server
from msr_live._realtime.connection import Connection, as_text
from msr_live._realtime.errors import BadEvent, refusal_event
from msr_live._realtime.receiving import Receiver
from msr_live._realtime.schema import Session
from msr_live._settings import can_listen, can_reply

ROUTE = "/v1/realtime"
_TRANSCRIPTIONS = "/v1/audio/transcriptions"
_NEEDS = "the field messages and the terminal text, or the field audio and the terminal transcript"
# WebSocket's codes for a request that breaks a rule, and for one that may work later.
_REFUSED, _TRY_LATER = 1008, 1013


def add_route(server: msr_server.Server) -> None:
    server.offer(ROUTE, lambda engine: can_reply(engine) or can_listen(engine), _NEEDS)
    most, talks = server.options["max_talks"], set[Receiver]()

    @server.router.websocket(ROUTE)
    async def realtime(socket: WebSocket) -> None:
        # A browser hangs up unless one of its subprotocols is chosen.
        offered = socket.scope.get("subprotocols") or [None]
        # Accepted before it is checked, since a page cannot read why a handshake failed.
        await socket.accept("realtime" if "realtime" in offered else offered[0])
        try:
            if len(talks) >= most:
                why = f"the server has its {most} talks open (--max-talks); try again later"
                raise msr.Refused(why, retryable=True, code="rate_limit_exceeded")
            talks.add(
                receiver := _begin(
                    server, socket.query_params.get("model"), socket.query_params.get("intent")
                )
            )
        except msr.Refused as refusal:
            with contextlib.suppress(WebSocketDisconnect):
                await socket.send_text(as_text(refusal_event(refusal)))
                await socket.close(_TRY_LATER if refusal.retryable else _REFUSED)
            return
        try:
            with server.shutdown.hold():
                await Connection(socket, receiver, server.shutdown).run()
        finally:
            talks.remove(receiver)


def _begin(server: msr_server.Server, model: str | None, intent: str | None) -> Receiver:
    if intent not in (None, "transcription"):
        raise BadEvent(f"'intent' can only be transcription, not {reprlib.repr(intent)}", "intent")
    if intent:
        name = server.find(_TRANSCRIPTIONS, model or "whisper-1", prefer=lambda engine: not can_reply(engine))
    else:
        name = server.find(ROUTE, model or "gpt-realtime", prefer=lambda e: can_reply(e) and can_listen(e))
    engine = server.engines[name]

    def check_model(asked: str) -> None:
        if server.find(ROUTE, asked, prefer=lambda other: other is engine) != name:
            why = f"this session's model is '{name}'; choose another in the address, with ?model=NAME"
            raise BadEvent(why, code="unsupported")

    first = Session.read(
        {"type": "transcription" if intent or not can_reply(engine) else "realtime", "model": name}
    )
    return Receiver(engine, server.voices(name), first, check_model)
