"""The sampling options of a request, and the stage's config, which holds their defaults."""

import difflib
import logging
import reprlib
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, Literal, Self

import attrs

import msr_framework as msr

MAX_STOPS = 64
MAX_STOP_LENGTH = 256
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh")
#: The variables through which chat templates are told whether to reason, and how much.
THINKING_SWITCHES = ("enable_thinking", "thinking", "disable_reasoning", "thinking_mode", "thinking_budget")
THINKING_LEVELS = ("reasoning_effort", "thinking_effort", "reasoning_strength")
# More than any context holds.
_NO_LIMIT = 2**31 - 1
_log = logging.getLogger("msr_llm")


def _number(kind: type, rule: str, holds: Callable[[Any], bool]) -> Callable[[Any, Any, Any], None]:
    def validate(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
        if isinstance(value, bool) or not isinstance(value, kind) or not holds(value):
            raise ValueError(f"{field.name} must be {rule}, not {reprlib.repr(value)}")

    return validate


def _count(least: int) -> Callable[[Any, Any, Any], None]:
    return _number(Integral, f"a whole number, {least} or more", lambda n: least <= n < 2**63)


def _stops(_: object, __: object, value: object) -> None:
    if not (
        isinstance(value, tuple)
        and len(value) <= MAX_STOPS
        and all(isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in value)
    ):
        raise ValueError(
            f"stop must be up to {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters, "
            f"not {reprlib.repr(value)}"
        )


@attrs.frozen(kw_only=True)
class Sampling:
    """How one request's tokens are chosen, and when its reply ends."""

    max_tokens: int = attrs.field(
        default=1024, validator=_count(1), metadata={"help": "The most tokens in a reply."}
    )
    min_tokens: int = attrs.field(
        default=0, validator=_count(0), metadata={"help": "A reply does not stop before this many tokens."}
    )
    temperature: float = attrs.field(
        default=0.0,
        validator=_number(Real, "a number from 0 to 100", lambda t: 0 <= t <= 100),
        metadata={"help": "0 takes the likeliest token; higher is more random."},
    )
    top_p: float = attrs.field(
        default=1.0,
        validator=_number(Real, "a number from 0 to 1", lambda p: 0 <= p <= 1),
        metadata={"help": "Draw from the likeliest tokens that hold this much probability."},
    )
    top_k: int = attrs.field(
        default=0, validator=_count(0), metadata={"help": "Draw from this many likeliest tokens; 0 is all."}
    )
    repetition_penalty: float = attrs.field(
        default=1.0,
        validator=_number(Real, "a number from 0.01 to 100", lambda r: 0.01 <= r <= 100),
        metadata={"help": "Above 1, tokens already in the prompt or the reply are less likely."},
    )
    presence_penalty: float = attrs.field(
        default=0.0,
        validator=_number(Real, "a number from -2 to 2", lambda p: -2 <= p <= 2),
        metadata={"help": "Taken off the logit of each token that the reply already holds."},
    )
    frequency_penalty: float = attrs.field(
        default=0.0,
        validator=_number(Real, "a number from -2 to 2", lambda p: -2 <= p <= 2),
        metadata={"help": "Taken off a token's logit for each time that the reply holds it."},
    )
    seed: int | None = attrs.field(
        default=None,
        validator=attrs.validators.optional(
            _number(Integral, "a whole number that fits 64 bits", lambda n: -(2**63) <= n < 2**64)
        ),
        metadata={"help": "Makes a sampled reply repeatable."},
    )
    stop: tuple[str, ...] = attrs.field(
        default=(), validator=_stops, metadata={"help": "The reply ends before the first of these strings."}
    )

    def __attrs_post_init__(self) -> None:
        if self.min_tokens > (self.max_tokens or _NO_LIMIT):
            raise ValueError(f"min_tokens ({self.min_tokens}) is more than max_tokens ({self.max_tokens})")

    @property
    def greedy(self) -> bool:
        # Dividing by a smaller temperature overflows, and would choose the same token.
        return self.temperature < 1e-5 or self.top_k == 1 or self.top_p == 0

    def with_options(self, options: Mapping[str, Any] | None) -> "Sampling":
        """These defaults under a request's options, in which None means the default. Raises ValueError."""
        return Sampling(**self._merged(Sampling, options))

    def _merged(self, keys: "type[Sampling]", options: Mapping[str, Any] | None) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in attrs.fields(keys)}
        for key, value in (options or {}).items():
            if key not in values:
                close = difflib.get_close_matches(str(key)[:100], values, n=1)
                hint = f" (did you mean {close[0]!r}?)" if close else ""
                raise ValueError(
                    f"unknown sampling key {reprlib.repr(key)}{hint}; the keys are {', '.join(values)}"
                )
            if value is not None:
                values[key] = value
        if isinstance(stop := values["stop"], str | list):
            values["stop"] = (stop,) if isinstance(stop, str) else tuple(stop)
        return values


def _option(default: Any, kind: Any, rule: str, text: str) -> Any:
    def validate(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
        if not isinstance(value, kind):
            raise ValueError(f"{field.name} must be {rule}, not {reprlib.repr(value)}")

    return attrs.field(default=default, validator=validate, metadata={"help": text})


def _unset(key: str, default: str) -> Any:
    """A key of `Sampling` whose default is not known until a checkpoint or a request is."""
    field = attrs.fields_dict(Sampling)[key]
    assert field.validator is not None
    text = f"{field.metadata['help']} By default {default}."
    return attrs.field(
        default=None, validator=attrs.validators.optional(field.validator), metadata={"help": text}
    )


def _effort(_: object, __: Any, value: Any) -> None:
    if value is not None and value not in EFFORTS:
        raise ValueError(f"reasoning_effort must be one of {', '.join(EFFORTS)}, not {reprlib.repr(value)}")


@attrs.frozen(kw_only=True)
class ChatSampling(Sampling):
    """The sampling keys of a chat model. A stage's config may leave `Sampling`'s own unset, as None.

    `with_checkpoint` at load, and then `with_options` for a request, give each of those a value.
    """

    max_tokens: int | None = _unset("max_tokens", "it may fill the context")  # type: ignore[assignment]
    temperature: float | None = _unset("temperature", "the checkpoint's, or 0")  # type: ignore[assignment]
    top_p: float | None = _unset("top_p", "the checkpoint's, or 1")  # type: ignore[assignment]
    top_k: int | None = _unset("top_k", "the checkpoint's, or 0")  # type: ignore[assignment]
    repetition_penalty: float | None = _unset("repetition_penalty", "the checkpoint's, or 1")  # type: ignore[assignment]
    reasoning_effort: str | None = attrs.field(
        default=None,
        validator=_effort,
        metadata={"help": f"One of {', '.join(EFFORTS)}. By default none if spoken, or else the template's."},
    )
    template: Mapping[str, Any] = _option(
        attrs.Factory(dict), Mapping, "a mapping", "Variables for the chat template, like enable_thinking."
    )
    stop_loops: bool | None = _option(
        None, bool | None, "true or false", "End a reply that repeats itself. By default only a spoken one."
    )

    def with_checkpoint(self, generation: Mapping[str, Any]) -> Self:
        """With the settings of a `generation_config.json` for the keys that are unset."""
        keys = ("temperature", "top_p", "top_k", "repetition_penalty")
        asked: dict[str, Any] = {key: generation.get(key) for key in keys}
        if not generation.get("do_sample"):
            asked["temperature"] = None
        elif asked["temperature"] is None:
            asked["temperature"] = 1.0
        if asked["top_k"] == -1:
            asked["top_k"] = 0
        if generation.get("do_sample") and generation.get("min_p"):
            _log.warning("the checkpoint's min_p is not used: it is not one of the sampling keys")
        for key in ("presence_penalty", "frequency_penalty"):
            if generation.get(key) and not getattr(self, key):
                _log.warning("the checkpoint's %s is not used; set config.%s to have it", key, key)
        config = self
        for key, value in asked.items():
            try:
                config = attrs.evolve(config, **{key: value}) if getattr(self, key) is None else config
            except ValueError as error:
                _log.warning("a sampling setting of the checkpoint is not used: %s", error)
        return config

    def with_options(self, options: Mapping[str, Any] | None, *, spoken: bool = False) -> "ChatSampling":
        """`spoken` is whether the reply will be, as `seat.leads_to("audio")` says."""
        return ChatSampling(**self._settled(ChatSampling, options, spoken))

    def _settled(
        self, keys: "type[ChatSampling]", options: Mapping[str, Any] | None, spoken: bool
    ) -> dict[str, Any]:
        values = {key: value for key, value in self._merged(keys, options).items() if value is not None}
        thinking, variables = {*THINKING_SWITCHES, *THINKING_LEVELS}, self.template
        if (options or {}).get("reasoning_effort") is not None:
            variables = {name: value for name, value in variables.items() if name not in thinking}
        if isinstance(own := (options or {}).get("template", {}), Mapping | None):
            values["template"] = variables = {**variables, **(own or {})}
        defaults = attrs.asdict(Sampling()) | {"max_tokens": _NO_LIMIT, "stop_loops": spoken}
        if spoken and thinking.isdisjoint(variables):
            defaults["reasoning_effort"] = "none"
        return defaults | values


@attrs.frozen(kw_only=True)
class Options(ChatSampling):
    """All the sampling keys of `llm.backbone`."""

    tool_choice: str = _option("auto", str | Mapping, "a string", "auto, none, required, or a tool's name.")
    parallel_tool_calls: bool = _option(
        True, bool, "true or false", "Whether a reply may hold several calls."
    )
    json_schema: Mapping[str, Any] | None = _option(
        None, Mapping | None, "a JSON schema, as a mapping", "The reply is JSON that fits this schema."
    )
    continue_final_message: bool = _option(
        False, bool, "true or false", "Go on with the last assistant message, and start no new one."
    )

    def with_options(self, options: Mapping[str, Any] | None, *, spoken: bool = False) -> "Options":
        return Options(**self._settled(Options, options, spoken))


@attrs.frozen(kw_only=True)
class Config(Options):
    max_seq: int | None = attrs.field(
        default=None,
        validator=attrs.validators.optional(_count(2)),
        metadata={"help": "Tokens of prompt and reply: 4096, 8192 with images, or the model's lower limit."},
    )
    precision: Literal["auto", "int4", "int8", "bf16", "fp32"] = attrs.field(
        default="auto", metadata={"help": "The weights' format; auto is int8 on a CPU and bf16 on a GPU."}
    )
    cache_tokens: int | None = attrs.field(
        default=None,
        validator=attrs.validators.optional(_count(2)),
        metadata={"help": "The positions that all requests share; by default max_batch * max_seq."},
    )
    draft: msr.Artifact | None = attrs.field(
        default=None, metadata={"help": "A small model with the same vocabulary, to speed up replies."}
    )
    reasoning: Literal["inline", "separate"] = attrs.field(
        default="separate",
        metadata={"help": "Whether reasoning is in the text, in <think> tags, or on a port of its own."},
    )
    system_prompt: str | None = attrs.field(
        default=None, metadata={"help": "The system message of a request whose messages bring none."}
    )
