"""The config keys of the three runners."""

# ruff: noqa: RUF009 - `_key` and `_option` make fields, not defaults

import json
import re
from collections.abc import Mapping
from typing import Any, Literal
from urllib.parse import urlsplit

import attrs
from attrs import validators

from msr_openai._rules import SAMPLING, SPEECH, Rule, checked

#: Sampling keys that OpenAI's API lacks, each with the value that asks for nothing.
EXTENSIONS = {
    "min_tokens": 0,
    "top_k": 0,
    "repetition_penalty": 1,
    "continue_final_message": False,
    "template": {},
}


# Neither of these two repeats the value, which may hold a secret.
def _check_url(_config: object, _field: object, url: str) -> None:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("base_url must look like http://127.0.0.1:8000/v1")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("base_url may hold no user name, password or query; for a key, set api_key_env")


def _check_variable(_config: object, _field: object, name: str | None) -> None:
    if name is not None and not re.fullmatch(r"[A-Za-z_]\w*", name):
        raise ValueError(
            "api_key_env must be the name of an environment variable, such as MY_KEY, not the key"
        )


def _check_json(_config: object, field: "attrs.Attribute[Any]", table: Mapping[str, Any]) -> None:
    try:
        json.dumps(dict(table), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{field.name} cannot be sent as JSON: {error}") from None


def _key(help: str, default: Any = attrs.NOTHING, validator: Any = None) -> Any:
    return attrs.field(default=default, validator=validator, metadata={"help": help})


def _option(help: str, rules: Mapping[str, Rule] = SAMPLING, default: Any = None) -> Any:
    return _key(help, default, lambda _, field, value: checked({field.name: value}, rules, "config"))


@attrs.frozen(kw_only=True)
class RemoteConfig:
    base_url: str = _key("Where the API is, such as http://127.0.0.1:8000/v1.", validator=_check_url)
    model: str = _key("The model's name on that server.", validator=validators.min_len(1))
    api_key_env: str | None = _key(
        "The environment variable that holds the key. Without it, no key is sent.", None, _check_variable
    )
    timeout: float = _key(
        "Seconds to wait for the server's answer, and for each further part of it.", 120.0, validators.gt(0)
    )
    retries: int = _key(
        "Further tries of a call that could not connect, or got a status such as 429 or 503.",
        0,
        validators.ge(0),
    )
    extra_body: dict[str, Any] = _key(
        "Fields of the server's own, added to each call.", attrs.Factory(dict), _check_json
    )


@attrs.frozen(kw_only=True)
class ChatConfig(RemoteConfig):
    system_prompt: str | None = _key("The system message of a request whose messages bring none.", None)
    reasoning: Literal["inline", "separate"] = _key(
        "Whether the model's thinking goes to the port `reasoning`, or is a <think> section of the text.",
        "separate",
    )
    context_tokens: int | None = _key(
        "The model's context, for a conversation to keep within.", None, validators.optional(validators.gt(0))
    )
    extensions: bool = _key(f"Whether the server takes {', '.join(EXTENSIONS)}.", False)
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] = _key(
        "The name under which the server takes max_tokens.", "max_tokens"
    )
    max_tokens: int | None = _option("The most tokens in a reply.")
    min_tokens: int | None = _option("A reply does not stop before this many tokens.")
    temperature: float | None = _option("0 takes the likeliest token; higher is more random.")
    top_p: float | None = _option("Draw from the likeliest tokens that hold this much probability.")
    top_k: int | None = _option("Draw from this many likeliest tokens.")
    repetition_penalty: float | None = _option("Above 1, tokens that have occurred are less likely.")
    presence_penalty: float | None = _option("Taken off the logit of each token that the reply holds.")
    frequency_penalty: float | None = _option(
        "Taken off a token's logit for each time that the reply holds it."
    )
    seed: int | None = _option("Asks for a repeatable reply.")
    stop: tuple[str, ...] | None = _option("The reply ends before the first of these strings.")
    json_schema: dict[str, Any] | None = _option("The reply is JSON that fits this schema.")
    reasoning_effort: str | None = _option("How much a model that can think does so.")
    template: dict[str, Any] | None = _option("Variables for the server's chat template.")

    def __attrs_post_init__(self) -> None:
        self.sampling(None)

    def sampling(self, options: Mapping[str, Any] | None) -> dict[str, Any]:
        """A request's options over the stage's, without those that ask for nothing. Raises ValueError."""
        own = attrs.asdict(
            self, recurse=False, filter=lambda key, value: key.name in SAMPLING and value is not None
        )
        given = checked(options, SAMPLING, "sampling")
        values = own | given | {"template": {**own.get("template", {}), **given.get("template", {})}}
        if values.pop("stop_loops", False):
            raise ValueError("stop_loops cannot be asked of a remote model; limit the reply with max_tokens")
        for key, neutral in EXTENSIONS.items():
            if values.get(key, neutral) == neutral:
                values.pop(key, None)
            elif not self.extensions:
                raise ValueError(
                    f"{key} is not in OpenAI's API, and a server may ignore it; "
                    "if this one takes it, set the stage's config.extensions = true"
                )
        return values


@attrs.frozen(kw_only=True)
class TranscriberConfig(RemoteConfig):
    language: str = _key("The language's code, for a request that names none; auto detects it.", "auto")
    stream: bool = _key("Whether to ask for the text as it comes.", True)
    max_seconds: int = _key("Longer audio is refused.", 4 * 3600, validators.gt(0))


@attrs.frozen(kw_only=True)
class VoiceConfig(RemoteConfig):
    voice: str = _option("The server's voice, for a request that names none.", SPEECH, "alloy")
    voices: tuple[str, ...] = _key("More of the server's voices, for `msr serve` to list and pass on.", ())
    speed: float | None = _option("The pace for a request that sets none, from 0.25 to 4.", SPEECH)
