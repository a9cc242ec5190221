"""Chunks between lanes on a GPU. Each test delays one stream, so that a missing event gives wrong numbers."""

import subprocess
import sys
import textwrap
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Annotated

import pytest
import torch
from toys import BLOCKED, DONE, MORE, PATIENCE, config_of, toy

import msr_framework as msr

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

CHUNKS, SIZE = 60, 1 << 18


def dawdle(slow):
    if slow:
        torch.cuda._sleep(1_000_000)


def producer(device, slow):
    def step(seat):
        index = seat.state = (seat.state or 0) + 1
        block = torch.zeros(SIZE, device=device)
        dawdle(slow and device == "cuda")
        block += index + 1000 * int(seat.inputs["text"].value)
        seat.emit("blocks", (block, {"twice": [block * 2], "name": "kept"}))
        return DONE if index == CHUNKS else MORE

    return toy("make", ports={"blocks": msr.Port("blocks")}, step=step)


def consumer(device, slow):
    def step(seat):
        blocks = seat.inputs["blocks"]
        seat.state = seat.state or []
        for block, more in blocks.read():
            assert (block.device.type, more["twice"][0].device.type, more["name"]) == (device, device, "kept")
            dawdle(slow and device == "cuda")
            seat.state.append(torch.stack([block.min(), block.max(), more["twice"][0].min() / 2]))
        if not blocks.ended:
            return BLOCKED
        seat.emit("seen", torch.stack(seat.state))
        return DONE

    inputs = {"blocks": msr.Input("blocks", streaming=True)}
    return toy("use", inputs=inputs, ports={"seen": msr.Port("hidden")}, step=step)


@pytest.mark.parametrize("slow", ["producer", "consumer"])
@pytest.mark.parametrize(("source", "target"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_chunks_cross_lanes_intact_under_load(source, target, slow):
    stages = {
        "make": {"runner": "make", "lane": "a", "max_batch": 4, "inputs": {"text": "request:text"}},
        "use": {"runner": "use", "lane": "b", "max_batch": 4, "inputs": {"blocks": "make:blocks"}},
    }
    config = config_of(stages, {"seen": "use:seen"}, {"a": {"device": source}, "b": {"device": target}})
    runners = msr.StageRegistry([producer(source, slow == "producer"), consumer(target, slow == "consumer")])
    with msr.Engine.load(config, runners=runners) as engine:
        channels = [msr.StreamChannel() for _ in range(8)]
        for number, channel in enumerate(channels):
            engine.submit({"request:text": str(number)}, msr.Sinks(seen=channel), timeout=PATIENCE)
        for number, channel in enumerate(channels):
            (seen,) = channel
            expected = torch.arange(1.0, CHUNKS + 1) + 1000 * number
            assert torch.equal(seen, expected[:, None].expand(-1, 3))


@pytest.mark.parametrize("door", [msr.Engine, msr.MultiStageRuntime])
def test_a_stage_works_on_its_lanes_stream_and_a_payload_is_ordered_before_it(door):
    streams = []

    def step(seat):
        streams.append(torch.cuda.current_stream())
        seat.emit("x", seat.inputs["x"].value + 1)
        return DONE

    def preallocate():
        streams.append(torch.cuda.current_stream())

    runner = toy(
        "add",
        inputs={"x": msr.Input("hidden")},
        ports={"x": msr.Port("hidden")},
        step=step,
        preallocate=preallocate,
    )
    config = config_of({"add": {"runner": "add", "inputs": {"x": "request:x"}}}, {"x": "add:x"}, {"gpu": {}})
    with door.load(config, runners=msr.StageRegistry([runner])) as loaded:
        value, channel = torch.zeros(SIZE, device="cuda"), msr.StreamChannel()
        torch.cuda._sleep(200_000_000)
        loaded.submit({"request:x": value.add_(5)}, msr.Sinks(x=channel))
        if door is msr.MultiStageRuntime:
            loaded.run()
        assert torch.equal(next(channel), torch.full((SIZE,), 6.0))
    assert streams[0] == streams[1] != torch.cuda.default_stream() == torch.cuda.current_stream()


def test_a_cuda_fault_wakes_every_waiter_and_submit_says_so():
    # The fault spoils the process's CUDA context for good, so it gets a process of its own.
    program = """
        import torch, msr_framework as msr
        from toys import config_of, forever, toy, ask

        def step(seat):
            if seat.inputs["text"].value == "fault":
                torch.zeros(1, device="cuda")[torch.tensor([9], device="cuda")].item()
            return forever(seat)

        stages = {"a": {"runner": "a", "max_batch": 2, "inputs": {"text": "request:text"}}}
        config = config_of(stages, {"text": "a:text"}, {"gpu": {"device": "cuda"}})
        with msr.Engine.load(config, runners=msr.StageRegistry([toy("a", step=step)])) as engine:
            for request, _ in [ask(engine, "innocent"), ask(engine, "fault")]:
                print(request.result(30).error.splitlines()[0])
            try:
                ask(engine, "later")
            except msr.Refused as refusal:
                print(str(refusal).splitlines()[0])
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    done = subprocess.run(
        command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=PATIENCE
    )
    assert ["lane 'gpu' died" in line and "CUDA" in line for line in done.stdout.splitlines()] == [
        True
    ] * 3, done


@pytest.mark.parametrize("is_async", [False, True])
def test_a_function_works_on_its_lanes_stream_between_two_other_lanes(is_async):
    blocks = Annotated[tuple, msr.Kind("blocks")]

    def changed(chunk, ctx):
        assert torch.cuda.current_stream() != torch.cuda.default_stream() and chunk[0].device == ctx.device
        block = torch.zeros_like(chunk[0])
        dawdle(True)
        block += chunk[0] + 1
        return block, {"twice": [block * 2], "name": "kept"}

    def add_one(chunks: Iterator[blocks], ctx: msr.StageContext) -> Iterator[blocks]:
        for chunk in chunks:
            yield changed(chunk, ctx)

    async def async_add_one(chunks: AsyncIterator[blocks], ctx: msr.StageContext) -> AsyncIterator[blocks]:
        async for chunk in chunks:
            yield changed(chunk, ctx)

    stages = {
        "make": {"runner": "make", "lane": "a", "inputs": {"text": "request:text"}},
        "add": {"runner": "add", "lane": "b", "when": "request:add", "inputs": {"chunks": "make:blocks"}},
        "use": {"runner": "use", "lane": "c", "inputs": {"blocks": ["add:blocks", "make:blocks"]}},
    }
    stages = {name: stage | {"max_batch": 4} for name, stage in stages.items()}
    config = config_of(stages, {"seen": "use:seen"}, {lane: {"device": "cuda"} for lane in "abc"})
    function = msr.stage(async_add_one if is_async else add_one, name="add")
    runners = msr.StageRegistry([producer("cuda", True), function, consumer("cuda", False)])
    with msr.Engine.load(config, runners=runners) as engine:
        channels = [msr.StreamChannel() for _ in range(8)]
        for number, channel in enumerate(channels):
            payload = {"request:text": str(number), "request:add": number % 2 == 1}
            engine.submit(payload, msr.Sinks(seen=channel), timeout=PATIENCE)
        for number, (seen,) in enumerate(channels):
            expected = torch.arange(1.0, CHUNKS + 1) + 1000 * number + number % 2
            assert torch.equal(seen, expected[:, None].expand(-1, 3))


@pytest.mark.parametrize("by", ["each", "call"])
def test_further_runs_get_and_give_whole_tensors_across_lanes(by):
    row = Annotated[torch.Tensor, msr.Kind("hidden")]

    def late(value):
        block = torch.zeros(1, SIZE, device="cuda")
        dawdle(True)
        return block.add_(value)

    def make(text: str) -> Iterator[row]:
        yield from map(late, range(CHUNKS))

    def add(x: row) -> row:
        return late(x + 1)

    def call(x: Iterator[row], *, adder: msr.Callee) -> Iterator[row]:
        for item in x:
            yield adder(x=late(item)).result().hidden.clone()

    stages = {
        "make": {"runner": "make", "lane": "a", "inputs": {"text": "request:text"}},
        "add": {"runner": "add", "lane": "b", "max_batch": 4},
    }
    if by == "each":
        stages["add"]["inputs"] = {"x": {"each": "make:hidden"}}
    else:
        wiring = {"inputs": {"x": "make:hidden"}, "config": {"adder": "add"}}
        stages["call"] = {"runner": "call", "lane": "c", **wiring}
    lanes = {stage["lane"]: {"device": "cuda"} for stage in stages.values()}
    config = config_of(stages, {"rows": f"{[*stages][-1]}:hidden"}, lanes)
    runners = msr.StageRegistry([msr.stage(it, name=it.__name__) for it in (make, add, call)])
    with msr.Engine.load(config, runners=runners) as engine:
        rows = engine.generate(text="go", timeout=PATIENCE).rows
    assert torch.equal(rows.cpu(), torch.arange(1.0, CHUNKS + 1)[:, None].expand(-1, SIZE))


FAR_STAGES = """
from test_cuda_lanes import consumer, producer
from toys import forever, toy
import torch

def step(seat):
    if seat.inputs["text"].value == "fault":
        torch.zeros(1, device="cuda")[torch.tensor([9], device="cuda")].item()
    return forever(seat)

make, use, faulty = producer("cuda", True), consumer("cuda", False), toy("faulty", step=step)
"""


def test_a_lane_in_a_process_gets_tensors_from_anywhere_and_outlives_a_cuda_fault(tmp_path):
    (file := tmp_path / "far.py").write_text(FAR_STAGES)
    text = {"text": "request:text"}
    wiring = {
        "make_far": ("make", "far", text),
        "make_near": ("make", "near", text),
        "far_to_far": ("use", "far", {"blocks": "make_far:blocks"}),
        "near_to_far": ("use", "far", {"blocks": "make_near:blocks"}),
        "far_to_near": ("use", "near", {"blocks": "make_far:blocks"}),
        "faulty": ("faulty", "far", text),
    }
    stages = {
        name: {"runner": f"{file}:{runner}", "lane": lane, "max_batch": 2, "inputs": inputs}
        for name, (runner, lane, inputs) in wiring.items()
    }
    ways = [name for name in wiring if "_to_" in name]
    terminals = {name: f"{name}:seen" for name in ways} | {"text": "faulty:text"}
    lanes = {"near": {"device": "cuda"}, "far": {"device": "cuda", "process": True}}
    with msr.Engine.load(config_of(stages, terminals, lanes)) as engine:
        for _ in range(2):
            for number, way in enumerate(ways):
                seen = engine.generate(text=str(number), outputs=way, timeout=2 * PATIENCE)[way]
                assert torch.equal(
                    seen, (torch.arange(1.0, CHUNKS + 1) + 1000 * number)[:, None].expand(-1, 3)
                )
            with pytest.raises(msr.RequestFailed, match=r"(?s)lane 'far' was lost: .*CUDA"):
                engine.generate(text="fault", outputs="text", timeout=PATIENCE)
        assert engine.status().lanes["far"].restarts >= 1 and not engine.status().error
