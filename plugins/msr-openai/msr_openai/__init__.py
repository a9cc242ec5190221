"""The runners `openai.chat`, `openai.transcriber` and `openai.voice`: models behind OpenAI's API."""

import msr_framework as msr
from msr_openai._config import ChatConfig, TranscriberConfig, VoiceConfig

__all__: list[str] = []


def _build_chat(ctx: msr.StageContext) -> msr.IStage:
    from msr_openai._chat import Chat

    return Chat(ctx)


def _build_transcriber(ctx: msr.StageContext) -> msr.IStage:
    from msr_openai._transcriber import Transcriber

    return Transcriber(ctx)


def _build_voice(ctx: msr.StageContext) -> msr.IStage:
    from msr_openai._voice import Voice

    return Voice(ctx)


@msr.hookimpl
def msr_runners() -> list[msr.Runner]:
    # With all that `llm.backbone` has, so that any topology's wiring still holds. The last two are refused.
    chat_inputs = {
        "messages": "messages",
        "transcript": "text",
        "prompt": "text",
        "sampling": "options",
        "tools": "tools",
        "images": "images",
        "image_text": "text",
        "image_embeds": "embeds",
    }
    return [
        msr.Runner(
            "openai.chat",
            build=_build_chat,
            inputs={name: msr.Input(kind, optional=True) for name, kind in chat_inputs.items()},
            ports={
                "text": msr.Port("text"),
                "reasoning": msr.Port("text"),
                "tool_calls": msr.Port("tool_calls"),
            },
            config=ChatConfig,
            batches=True,
        ),
        msr.Runner(
            "openai.transcriber",
            build=_build_transcriber,
            inputs={
                "audio": msr.Input("audio"),
                "language": msr.Input("text", optional=True),
                "transcription": msr.Input("options", optional=True),
            },
            ports={"text": msr.Port("text"), "segments": msr.Port("segments")},
            config=TranscriberConfig,
            batches=True,
        ),
        msr.Runner(
            "openai.voice",
            build=_build_voice,
            inputs={"text": msr.Input("text", streaming=True), "speech": msr.Input("options", optional=True)},
            ports={"audio": msr.Port("audio")},
            config=VoiceConfig,
            batches=True,
        ),
    ]
