"""What the bodies of /v1/chat/completions and /v1/responses share."""

from typing import Annotated, Any, ClassVar, Literal

import attrs
from pydantic import BeforeValidator, Field

from msr_server import _limits
from msr_server.routing import Body, Items, ModelBody

MODES = ("auto", "none", "required")
Mode = Literal["auto", "none", "required"]
#: Stages know none above `xhigh`.
Effort = Annotated[
    Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None,
    BeforeValidator(lambda effort: "xhigh" if effort == "max" else effort),
]


class Part(Body):
    hints: ClassVar[tuple[str, ...]] = ("prompt_cache_breakpoint", "cache_control")


class RefusalPart(Part):
    type: Literal["refusal"]
    refusal: str


class Function(Body):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Call(Body):
    """A call that the model made in an earlier turn."""

    hints: ClassVar[tuple[str, ...]] = ("parsed_arguments",)

    name: str
    # Some clients keep nothing for a call that had no arguments.
    arguments: Annotated[str, BeforeValidator(lambda text: "{}" if text == "" else text)] = "{}"

    def with_id(self, call_id: str, extra_content: dict[str, Any] | None) -> dict[str, Any]:
        """`extra_content` is what the model's maker needs back with a call, such as a signature."""
        function = {"name": self.name, "arguments": self.arguments}
        extra = {} if extra_content is None else {"extra_content": extra_content}
        return {"id": call_id, "type": "function", "function": function, **extra}


@attrs.frozen
class ToolChoice:
    """Each route's forms of `tool_choice`, in one."""

    mode: Mode | Literal["named"]
    #: The tool that is named, or those that are allowed. None allows all.
    names: list[str] | None = None


class PlainFormat(Body):
    type: Literal["text", "json_object"]

    def json_schema_asked(self) -> dict[str, Any] | None:
        return None if self.type == "text" else {"type": "object"}


class Schema(Body):
    name: str = "reply"
    description: str | None = None
    strict: bool | None = None
    # Pydantic's models have a method called `schema`.
    definition: dict[str, Any] = Field({"type": "object"}, alias="schema")


class ReplyBody(ModelBody):
    hints: ClassVar[tuple[str, ...]] = (
        "user",
        "store",
        "safety_identifier",
        "service_tier",
        "cache_prompt",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
    )

    stream: bool = False
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    seed: int | None = None
    stop: Annotated[
        Items[str] | None,
        Field(max_length=_limits.STOPS),
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
    ] = None
    parallel_tool_calls: bool | None = None
    # The rest are not OpenAI's.
    min_tokens: int | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    stop_loops: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    msr_details: bool = False
    msr_outputs: Items[str] = Field([])
