"""What `@msr.stage` reads from a signature, and what it says of one that it cannot read."""

import copy
import functools
import re
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any, Literal, NamedTuple

import attrs
import pytest
import torch
from toys import config_of

import msr_framework as msr
from msr_framework import testing

Embeds = Annotated[torch.Tensor, msr.Kind("embeds")]


@msr.stage
def shout(text: str, *, suffix: Annotated[str, "What follows."] = "!") -> str:
    """Makes it loud."""
    return text.upper() + suffix


def test_a_stage_is_a_runner_that_can_still_be_called():
    assert isinstance(shout, msr.Runner) and shout("a", suffix="?") == "A?"
    assert (shout.name, shout.__name__, shout.__doc__) == ("shout", "shout", "Makes it loud.")
    assert testing.run(shout, {"text": "a"}, config={"suffix": "."}).values == {"text": "A."}
    assert "loud" in msr.StageRegistry([msr.stage(name="loud")(shout.__wrapped__)])


@pytest.mark.parametrize(
    ("annotation", "kind"),
    [
        (str, "text"),
        (Literal["a", "b"], "text"),
        (bool, "flag"),
        (dict, "options"),
        (dict[str, Any], "options"),
        (int, "data"),
        (int | float | None, "data"),
        (list, "data"),
        (list[dict[str, Any] | str], "data"),
        (msr.Image | None, "image"),
        (list[msr.Image], "images"),
        (msr.Audio, "audio"),
        (msr.Video | None, "video"),
        (msr.Messages, "messages"),
        (msr.Messages | None, "messages"),
        (Embeds, "embeds"),
        (Annotated[list[int], msr.Kind("ids")], "ids"),
        (Annotated[str, "only a remark"], "text"),
        ("Embeds | None", "embeds"),
        ("Annotated[not_imported.Array[int], msr.Kind('array')]", "array"),
    ],
)
def test_an_annotation_gives_the_kind(annotation, kind):
    def same(value):
        return value

    same.__annotations__ = {"value": annotation, "return": annotation}
    runner = msr.stage(same)
    assert (dict(runner.inputs), dict(runner.ports)) == ({"value": msr.Input(kind)}, {kind: msr.Port(kind)})


class Verdict(NamedTuple):
    safe: bool
    reason: str | None = None


def test_defaults_streams_and_fields_are_declared():
    @msr.stage
    def judge(ctx: msr.StageContext, text: Iterator[str], hint: str = "") -> Iterator[Verdict]:
        yield Verdict(True)

    assert judge.inputs == {
        "text": msr.Input("text", streaming=True),
        "hint": msr.Input("text", optional=True),
    }
    assert (judge.ports, judge.config) == ({"safe": msr.Port("flag"), "reason": msr.Port("text")}, None)


def test_a_decorator_between_hides_nothing():
    def logged(function):
        return functools.wraps(function)(lambda *arguments: function(*arguments))

    @msr.stage
    @logged
    async def letters(text: str) -> AsyncIterator[str]:
        for letter in text:
            yield letter

    assert testing.run(letters, {"text": "ab"}).chunks == {"text": ["a", "b"]}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(text) -> str: ...", "'text' has no annotation.*text: str"),
        ("def f(text: str, *, size=1) -> str: ...", "'size' has no annotation"),
        ("def f(text: str, size: set = ()) -> str: ...", r"'size' has the type set.*msr.Kind.*\*, size: set"),
        ("def f(text: str | bool) -> str: ...", "'text' has the type str | bool"),
        ("def f(text: [str]) -> str: ...", "'text' has the type"),
        ("def f(text: 'Nowhere') -> str: ...", "'text' uses 'Nowhere'"),
        ("def f(*, a: 'list[Nowhere]') -> str: ...", "'a' uses 'Nowhere'"),
        ("def f(text: 'a b') -> str: ...", "annotation of 'text'"),
        ("def f(*texts: str) -> str: ...", "'texts' takes any arguments"),
        ("def f(**keys: str) -> str: ...", "'keys' takes any arguments"),
        ("def f(*, sound: msr.Audio) -> str: ...", r"'sound' is a config key.*before the \*"),
        ("def f(text: str): ...", "no return annotation.*-> str"),
        ("def f(text: str) -> None: ...", "returns None"),
        ("def f(text: str) -> tuple[str, bool]: ...", "its result.*NamedTuple"),
        ("def f(text: str) -> str: yield", r"generator.*-> Iterator\[str\]"),
        ("async def f(text: str) -> Iterator[str]: yield", r"-> AsyncIterator\[str\]"),
        ("def f(text: str) -> Iterator[str]: ...", "is no generator"),
        ("def f(text: AsyncIterator[str]) -> str: ...", r"text: Iterator\[str\]"),
        ("async def f(text: Iterator[str]) -> str: ...", r"text: AsyncIterator\[str\]"),
        ("class R(NamedTuple): n: bytes\ndef f(text: str) -> R: ...", "the field 'n' of R"),
        ("def f(self, text: str) -> str: ...", "put @msr.stage above its class"),
        ("class f: pass", "needs a __call__"),
        ("class f:\n def __call__(self, a: str) -> str: ...\n async def close(self): ...", "close is async"),
        ("batch = True\ndef f(text: str) -> list[str]: ...", r"'text'.*text: list\[str\]"),
        ("batch = True\ndef f(text: list[str]) -> str: ...", r"-> list\[str\]"),
        ("def f(sounds: list[msr.Audio]) -> str: ...", "'sounds' has the type list"),
        ("def f(text: str, llm: msr.Callee) -> str: ...", r"\*, llm: Callee"),
        (
            "batch = True\ndef f(a: list[str], *, b: msr.Callee) -> list[str]: ...",
            "'b' calls for one request",
        ),
        ("f = 'a name'", "name="),
    ],
)
def test_a_signature_that_cannot_be_read_names_the_parameter_and_the_fix(source, message):
    names = globals() | {"batch": False}
    exec(source, names)
    with pytest.raises(TypeError, match=message):
        msr.stage(names["f"], batch=names["batch"])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"size": "1"}, "config.size: expected an integer"),
        ({"size": 1, "sise": 1}, "did you mean 'size'"),
        ({"size": 1, "mode": "fats"}, "did you mean 'fast'"),
        ({}, "config.size: this key is required"),
    ],
)
def test_config_is_checked_before_anything_is_built(config, message):
    @msr.stage
    class Tuned:
        def __init__(self, *, size: int, mode: Literal["fast", "exact"] | None = None):
            raise AssertionError("it was built")

        def __call__(self) -> str: ...

    topology = config_of({"a": {"runner": "Tuned", "config": config}}, {"text": "a:text"})
    with pytest.raises(msr.TopologyError, match=message):
        msr.Engine.load(topology, runners=msr.StageRegistry([Tuned]))


def test_an_entry_points_module_offers_its_own_stages_with_no_hook(install, command):
    source = '''
        from typing import Annotated
        from msr_other import borrowed

        @msr.stage
        def loud(text: str, *, times: Annotated[int, "How often."] = 2) -> str:
            """Says it again."""
            return text * times

        again = loud
        _private = msr.stage(loud.__wrapped__, name="private")

        @msr.stage(name="renamed")
        def other(text: str) -> str: ...

        @msr.stage(name="by.hook")
        def hooked(text: str) -> str: ...

        @msr.hookimpl
        def msr_runners():
            return [hooked]
    '''
    install("msr-other", "@msr.stage\ndef borrowed(text: str) -> str: ...")
    install("msr-mine", source)
    names = {
        runner.name for runner in msr.StageRegistry.discover() if runner.name.startswith(("msr_", "by."))
    }
    assert names == {"msr_mine.loud", "msr_mine.renamed", "by.hook", "msr_other.borrowed"}
    out = command("plugins msr_mine.loud")[1]
    assert all(part in out for part in ("Says it again.", "times  int, default 2", "How often."))
    assert command("plugins msr_mine:loud")[0] == 0


@msr.stage
class Marks:
    MARK = "!"

    def __call__(self, text: str) -> str:
        return text + Marks.MARK


def run(runner, **config):
    return testing.run(runner, {"text": "a"}, config=config).values["text"]


def test_a_class_that_is_a_stage_keeps_its_constants_and_can_be_subclassed_and_copied():
    @msr.stage
    class Twice(Marks):
        def __call__(self, text: str) -> str:
            return super().__call__(text) * 2

    assert (run(Marks), run(Twice)) == ("a!", "a!a!")
    assert copy.deepcopy(Marks) is Marks


def test_a_torch_module_is_read_by_its_forward():
    class Repeat(torch.nn.Module):
        def __init__(self, times: int = 2):
            super().__init__()
            self.times = times

        def forward(self, text: str) -> str:
            return text * self.times

    assert (run(msr.stage(Repeat), times=3), run(msr.stage(Repeat(4)))) == ("aaa", "aaaa")


def test_a_default_from_an_attrs_factory_is_a_default():
    @msr.stage
    @attrs.define
    class Joined:
        words: list[str] = attrs.Factory(lambda: ["b"])

        def __call__(self, text: str) -> str:
            return " ".join([text, *self.words])

    assert (run(Joined), run(Joined, words=["c"])) == ("a b", "a c")


def test_a_config_key_of_a_type_that_toml_lacks_keeps_its_default_and_is_named_if_set():
    @msr.stage
    def strip(text: str, *, pattern: re.Pattern = re.compile("a")) -> str:
        return pattern.sub("x", text)

    assert run(strip) == "x"
    with pytest.raises(msr.TopologyError, match=r"config\.pattern: its type, Pattern, cannot be written"):
        run(strip, pattern="b")
