"""From a session's parameters to a conversation's settings."""

import logging
from typing import Any

import msr_framework as msr
from msr_live._realtime.errors import BadEvent
from msr_live._realtime.schema import Response, Session, TurnDetection
from msr_live._settings import can_reply

#: Objects whose fields an update sets one by one. It replaces any other value whole.
_MERGED = ("audio", "input", "output", "transcription", "turn_detection")
_OF_A_RESPONSE = ("instructions", "output_modalities", "audio", "max_output_tokens", "reasoning")
_OF_TOOLS = ("tools", "tool_choice", "parallel_tool_calls")
#: For `semantic_vad`, by its `eagerness`.
_PATIENCE_SECONDS = {"low": 4.0, "medium": 2.0, "auto": 2.0, "high": 1.0}

_log = logging.getLogger("msr_live")


def updated(session: Session, changes: dict[str, Any], param: str) -> Session:
    return Session.read(_merged(session.model_dump(), changes), param)


def _merged(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    return old | {
        key: _merged(old.get(key) or {}, value) if key in _MERGED and isinstance(value, dict) else value
        for key, value in new.items()
    }


def for_response(session: Session, given: dict[str, Any]) -> tuple[Session, Response]:
    """The session as one response changes it, and that response's other parameters."""
    shared = {key: given[key] for key in (*_OF_A_RESPONSE, *_OF_TOOLS) if given.get(key) is not None}
    own = Response.read({key: value for key, value in given.items() if key not in shared}, "response")
    if isinstance(audio := shared.get("audio"), dict) and audio.get("input") is not None:
        raise BadEvent("only a session has 'audio.input'", "response.audio.input", "unknown_parameter")
    return updated(session, shared, "response"), own


def speaks(session: Session, engine: msr.Engine) -> bool:
    if session.output_modalities is None:
        return "audio" in engine.terminals
    return "audio" in session.output_modalities


def describe(session: Session, engine: msr.Engine) -> dict[str, Any]:
    whole = session.model_dump(exclude_none=True)
    # Null says that these are off.
    whole["audio"]["input"] = {"transcription": None, "turn_detection": None} | whole["audio"]["input"]
    if (turns := whole["audio"]["input"]["turn_detection"]) and turns["type"] == "server_vad":
        del turns["eagerness"]
    if session.type == "transcription":
        heard = {"input": whole["audio"]["input"]}
        return {"type": "transcription", "object": "realtime.transcription_session", "audio": heard}
    modalities = ["audio" if speaks(session, engine) else "text"]
    return whole | {"object": "realtime.session", "output_modalities": modalities}


def settings(session: Session, engine: msr.Engine, voices: list[str]) -> dict[str, Any]:
    heard = session.audio.input
    turns = heard.turn_detection or TurnDetection()
    result: dict[str, Any] = {
        "detect_turns": heard.turn_detection is not None,
        "auto_reply": turns.create_response and session.type == "realtime" and can_reply(engine),
        "interrupt": turns.interrupt_response,
        "threshold": turns.threshold,
        "silence_seconds": turns.silence_duration_ms / 1000,
        "patience_seconds": _PATIENCE_SECONDS[turns.eagerness] if turns.type == "semantic_vad" else 0,
        "lead_seconds": turns.prefix_padding_ms / 1000,
        "language": "",
        "transcription": {},
    }
    # Each of these only helps a transcriber along, so a topology that has no field for it goes without.
    if (asked := heard.transcription) is not None:
        languages = [asked.language] if asked.language else asked.languages or []
        if len(languages) == 1 and "language" in engine.fields:
            result["language"] = languages[0]
        prompt = " ".join(filter(None, [asked.prompt, ", ".join(asked.keywords or ())]))
        hints = {"prompt": prompt, "languages": languages if len(languages) > 1 else None}
        if "transcription" in engine.fields:
            result["transcription"] = {key: hint for key, hint in hints.items() if hint}
    return result | reply_settings(session, engine, voices, "session")


def reply_settings(session: Session, engine: msr.Engine, voices: list[str], param: str) -> dict[str, Any]:
    sampling: dict[str, Any] = {}
    if session.max_output_tokens != "inf":
        sampling["max_tokens"] = session.max_output_tokens
    if session.reasoning and session.reasoning.effort and "sampling" in engine.fields:
        sampling["reasoning_effort"] = session.reasoning.effort
    if tools := _tools(session, engine, param):
        if isinstance(choice := session.tool_choice, dict):
            sampling["tool_choice"] = {"type": "function", "function": {"name": choice["name"]}}
        elif choice != "auto":
            sampling["tool_choice"] = choice
        if not session.parallel_tool_calls:
            sampling["parallel_tool_calls"] = False
    elif session.tool_choice == "none" and "steps" in engine.terminals and "sampling" in engine.fields:
        # It holds for the topology's own tools too.
        sampling["tool_choice"] = "none"
    return {
        "instructions": session.instructions,
        "tools": tools,
        "sampling": sampling,
        "speech": _speech(session, voices) if speaks(session, engine) else {},
        "speak": speaks(session, engine),
    }


def _tools(session: Session, engine: msr.Engine, param: str) -> list[dict[str, Any]]:
    choice, param = session.tool_choice, f"{param}.tool_choice"
    if isinstance(choice, dict) and session.tools and all(t.name != choice["name"] for t in session.tools):
        raise BadEvent("'tool_choice' names a function that is not among 'tools'", param)
    if session.tools and not ("tools" in engine.fields and "tool_calls" in engine.terminals):
        why = "this topology cannot call tools: that takes the field 'tools' and the terminal 'tool_calls'"
        if choice not in ("auto", "none"):
            raise BadEvent(why, param, "unsupported")
        # As in chat: a reply with no call is a valid one.
        _log.warning("%s", why)
        return []
    functions = (tool.model_dump(exclude={"type"}, exclude_none=True) for tool in session.tools)
    return [{"type": "function", "function": function} for function in functions]


def _speech(session: Session, voices: list[str]) -> dict[str, Any]:
    output, speech = session.audio.output, dict[str, Any]()
    # Clients send one of OpenAI's voices unasked, so a name that the topology lacks means its default.
    if output.voice in voices:
        speech["voice"] = output.voice
    if output.speed != 1:
        speech["speed"] = output.speed
    return speech
