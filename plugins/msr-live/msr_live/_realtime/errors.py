"""Refusals in the protocol's shape."""

from typing import Any

import msr_framework as msr

#: Clients pass over an error with one of OpenAI's codes where they would hang up on any other.
_OPENAI_CODES = {
    ("input_audio_buffer.commit", "no_audio"): "input_audio_buffer_commit_empty",
    ("response.create", "reply_in_progress"): "conversation_already_has_active_response",
    ("response.cancel", "no_reply"): "response_cancel_not_active",
    ("conversation.item.create", "duplicate_id"): "item_create_duplicate_item_id",
    ("conversation.item.retrieve", "unknown_id"): "item_retrieve_invalid_item_id",
    ("conversation.item.truncate", "unknown_id"): "item_truncate_invalid_item_id",
    ("conversation.item.delete", "unknown_id"): "item_delete_invalid_item_id",
}

SHUTTING_DOWN = "server_shutting_down"


def error_type(code: str | None) -> str:
    return "server_error" if code in (None, "busy", SHUTTING_DOWN) else "invalid_request_error"


class BadEvent(msr.Refused):
    """A refusal that can name the parameter at fault."""

    def __init__(self, why: str, param: str | None = None, code: str = "invalid_value") -> None:
        super().__init__(why, code=code)
        self.param = param


def refusal_event(refusal: msr.Refused, asked: dict[str, Any] | None = None) -> dict[str, Any]:
    """`asked` is the client's event, as far as it could be read."""
    kind, event_id = _text(asked, "type"), _text(asked, "event_id")
    code = _OPENAI_CODES.get((kind or "", refusal.code or ""), refusal.code)
    param = refusal.param if isinstance(refusal, BadEvent) else None
    # LiveKit Agents knows this harmless case only by its first words.
    message = f"Cancellation failed: {refusal}" if refusal.code == "no_reply" else str(refusal)
    code = code or "invalid_value"
    error = {"type": error_type(code), "message": message, "code": code}
    return {"type": "error", "error": error | {"param": param, "event_id": event_id}}


def _text(asked: dict[str, Any] | None, key: str) -> str | None:
    value = asked and asked.get(key)
    return value if isinstance(value, str) else None
