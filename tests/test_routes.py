"""Which stages a request takes, and why one is refused."""

import numpy as np
import pytest
from toys import DONE, config_of, toy

import msr_framework as msr


def say_inputs(seat):
    seat.emit("text", "+".join(sorted(seat.inputs)))
    return DONE


RUNNERS = msr.StageRegistry(
    [
        toy("see", inputs={"image": msr.Input("image")}, step=say_inputs),
        toy(
            "think",
            inputs={
                "seen": msr.Input("text", optional=True),
                "messages": msr.Input("messages"),
                "options": msr.Input("options", optional=True),
            },
            step=say_inputs,
        ),
        toy("speak", step=say_inputs),
    ]
)
THINK = {"seen": "see:text", "messages": "request:messages", "options": "request:options"}
CONFIG = config_of(
    {
        "speak": {"runner": "speak", "inputs": {"text": "think:text"}},
        "think": {"runner": "think", "max_batch": 2, "inputs": THINK},
        "see": {"runner": "see", "inputs": {"image": "request:image"}},
    },
    {"text": "think:text", "speech": "speak:text", "caption": "see:text"},
)
MESSAGES, IMAGE = [{"role": "user", "content": "hi"}], np.zeros((2, 2, 3), np.uint8)


@pytest.fixture
def runtime(closing):
    return closing(msr.MultiStageRuntime.load(CONFIG, runners=RUNNERS))


def submit(runtime, outputs, **fields):
    sinks = msr.Sinks(**{name: msr.StreamChannel() for name in outputs})
    return runtime.submit({f"request:{name}": value for name, value in fields.items()}, sinks), sinks


@pytest.mark.parametrize(
    ("outputs", "image", "stages"),
    [
        (["text"], None, ("think",)),
        (["text"], IMAGE, ("see", "think")),
        (["speech"], None, ("think", "speak")),
        (["caption"], IMAGE, ("see",)),
    ],
)
def test_a_stage_is_active_when_it_is_available_and_needed(runtime, outputs, image, stages):
    assert submit(runtime, outputs, messages=MESSAGES, image=image)[0].route.stages == stages


def test_a_route_has_the_edges_between_its_stages(runtime):
    route = submit(runtime, ["speech"], messages=MESSAGES, image=IMAGE)[0].route
    assert set(route.edges) == {("see:text", "think:seen"), ("think:text", "speak:text")}


def test_options_do_not_split_a_cohort_and_a_skipped_input_is_absent(runtime):
    asked = [submit(runtime, ["text"], messages=MESSAGES, options=options) for options in (None, {})]
    runtime.run()
    assert [list(sinks.text) for _, sinks in asked] == [["messages"], ["messages+options"]]


def test_on_missing_fail_makes_an_optional_input_required():
    overrides = {"stages.think.inputs.seen.on_missing": "fail"}
    runtime = msr.MultiStageRuntime.load(CONFIG, runners=RUNNERS, overrides=overrides)
    with runtime, pytest.raises(msr.Refused, match="'speech' cannot be reached without request:image"):
        submit(runtime, ["speech"], messages=MESSAGES)


@pytest.mark.parametrize(
    ("outputs", "fields", "message"),
    [
        (["txt"], {}, "did you mean 'text'"),
        (["text"], {"mesages": MESSAGES}, "did you mean 'request:messages'"),
        (["text"], {"messages": "hi"}, "request:messages takes kind 'messages'"),
        (["text"], {"messages": [{"content": "hi"}]}, "message 0"),
        (["text"], {"messages": MESSAGES, "options": 3}, "expected a mapping"),
        (["caption"], {"image": IMAGE.astype(float)}, r"uint8 \[h, w, 3\]"),
        (["text", "caption"], {"messages": MESSAGES}, "'caption' cannot be reached without request:image"),
    ],
)
def test_a_refusal_names_its_cause(runtime, outputs, fields, message):
    with pytest.raises(msr.Refused, match=message) as refusal:
        submit(runtime, outputs, **fields)
    assert not refusal.value.retryable
