"""Seeded random graphs that branch, of functions and `IStage`s, beside a plain model of the rules.

MSR_GRAPHS=5000 runs more of them.
"""

import asyncio
import collections
import os
import random
import sys
from collections.abc import AsyncIterator, Iterator
from typing import NamedTuple

import attrs
import pytest
from toys import BLOCKED, DONE, PATIENCE, CountingChannel, config_of, load_here

import msr_framework as msr

GRAPHS = int(os.environ.get("MSR_GRAPHS", "150"))
FORMS = ["IStage", "IStage", "plain", "generator", "coroutine", "async generator", "batch"]


class Out(NamedTuple):
    text: str | None = None
    flag: bool | None = None
    word: str | None = None


@attrs.frozen
class Wired:
    sources: list
    default: str | None
    required: bool


@attrs.frozen
class Node:
    name: str
    form: str
    inputs: dict
    #: "when" or "unless", to a source and the words that it may equal.
    conditions: dict
    #: 70 is past the 64 unread chunks at which a producer pauses.
    adds: int

    def own(self, tag):
        """What it gives after its inputs' text. Its flag and its word vary by request, and may be nothing."""
        chance = random.Random(f"{self.name} {tag}")
        last = Out(None, chance.choice([True, True, False, None]), chance.choice(["a", "a", "b", None]))
        return [*(Out(f"{self.name}.{tag}.{index} ") for index in range(self.adds)), last]


class Model:
    """The manual's rules, for one request, by recursion and with no thought of time."""

    def __init__(self, nodes, fields):
        self.nodes, self.fields = nodes, fields

    def available(self, source):
        name, port = source.split(":")
        if name == "request":
            return port in self.fields
        node = self.nodes[name]
        tested = [source for source, _ in node.conditions.values() if not source.startswith("request")]
        return all(map(self.available, tested)) and all(
            any(map(self.available, w.sources)) for w in self.needs(node)
        )

    def needs(self, node):
        return [wired for wired in node.inputs.values() if wired.required and wired.default is None]

    def sure(self, source):
        node = self.nodes.get(source.split(":")[0])
        return self.available(source) and (
            node is None
            or (not node.conditions and all(any(map(self.sure, w.sources)) for w in self.needs(node)))
        )

    def route(self, sources):
        stages = set()
        for source in filter(self.available, sources):
            if node := self.nodes.get(source.split(":")[0]):
                lists = [w.sources for w in node.inputs.values()] + [[s] for s, _ in node.conditions.values()]
                stages |= {node.name}.union(*map(self.route, lists))
            if self.sure(source):
                break
        return stages

    def runs(self, source):
        node = self.nodes.get(source.split(":")[0])
        if node is None or not self.available(source):
            return self.available(source)
        for key, (tested, equals) in node.conditions.items():
            value = self.value(tested) if self.runs(tested) else None
            if value is None and not tested.startswith("request"):
                return False
            if (value in equals if equals else bool(value)) != (key == "when"):
                return False
        return all(any(map(self.runs, wired.sources)) for wired in self.needs(node))

    def first(self, sources, default=None):
        return next((self.value(source) for source in sources if self.runs(source)), default)

    def value(self, source):
        name, port = source.split(":")
        if name == "request":
            return self.fields[port]
        node = self.nodes[name]
        own = node.own(self.fields["tag"])
        if port != "text":
            return getattr(own[-1], port)
        passed = [self.first(wired.sources, wired.default) or "" for wired in node.inputs.values()]
        return "".join(passed + [out.text or "" for out in own])


class Relay(msr.IStage):
    def __init__(self, ctx, node, world):
        super().__init__(ctx)
        self.node, self.world = node, world

    def admit(self, seat):
        if self.world.mishaps.get(seat.inputs["tag"].value) == (self.node.name, "refuse"):
            raise ValueError("injected refusal")

    def prepare(self, seat):
        self.world.begin(self.node, seat.inputs["tag"].value)
        seat.state = [name for name in "ab" if name in seat.inputs]

    def step(self, seat):
        while seat.state:
            for chunk in (source := seat.inputs[seat.state[0]]).read():
                seat.emit("text", chunk)
            if not source.ended:
                return BLOCKED
            seat.state.pop(0)
        for out in self.world.end(self.node, seat.inputs["tag"].value):
            for port, chunk in out._asdict().items():
                if chunk is not None:
                    seat.emit(port, chunk)
        return DONE

    def finish(self, seat, reason):
        self.world.finishes[seat.request_id, self.node.name].append((reason, seat.prepared))


def runner_of(node, world):
    def generator(tag: str, a: Iterator[str] = (), b: Iterator[str] = ()) -> Iterator[Out]:
        world.begin(node, tag)
        for stream in (a, b):
            yield from map(Out, stream)
        yield from world.end(node, tag)

    def plain(tag: str, a: str = "", b: str = "") -> Out:
        outs = list(generator(tag, [a], [b]))
        return outs[-1]._replace(text="".join(out.text or "" for out in outs))

    def batch(tag: list[str], a: list[str] = "", b: list[str] = "") -> list[Out]:
        return list(map(plain, tag, a, b))

    async def coroutine(tag: str, a: str = "", b: str = "") -> Out:
        await asyncio.sleep(0)
        return plain(tag, a, b)

    async def async_generator(
        tag: str, a: AsyncIterator[str] | None = None, b: AsyncIterator[str] | None = None
    ) -> AsyncIterator[Out]:
        world.begin(node, tag)
        for stream in filter(None, (a, b)):
            async for chunk in stream:
                yield Out(chunk)
        for out in world.end(node, tag):
            yield out

    if node.form != "IStage":
        function = locals()[node.form.replace(" ", "_")]
        return msr.stage(function, name=node.name, batch=function is batch)
    inputs = {"tag": msr.Input("text"), **{name: msr.Input("text", True, True) for name in "ab"}}
    ports = {"text": msr.Port("text"), "flag": msr.Port("flag"), "word": msr.Port("text")}
    return msr.Runner(
        node.name, build=lambda ctx: Relay(ctx, node, world), inputs=inputs, ports=ports, batches=True
    )


class World:
    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        self.nodes, self.mishaps, self.cancels = {}, {}, {}
        self.begun, self.struck, self.finishes = set(), set(), collections.defaultdict(list)
        for index in range(chance.randint(1, 7)):
            texts = ["request:text", "request:extra", *(f"{name}:text" for name in self.nodes)][-4:]
            inputs = {
                name: Wired(self.some(texts), chance.choice([None, None, "default "]), chance.random() < 0.6)
                for name in "ab"[: chance.randint(0, 2)]
            }
            conditions = {}
            for key in chance.choice([[], [], ["when"], ["when"], ["unless"], ["when", "unless"]]):
                equals = chance.choice([None, None, ["a"], ["a", "b"]])
                conditions[key] = (
                    f"{chance.choice(['request', *self.nodes])}:{'word' if equals else 'flag'}",
                    equals,
                )
            name = f"n{index}"
            self.nodes[name] = Node(
                name, chance.choice(FORMS), inputs, conditions, chance.choice([0, 1, 3, 70])
            )
        self.terminals = {
            f"t{index}": self.some([f"{name}:text" for name in self.nodes]) for index in range(3)
        }

    def some(self, sources):
        return self.chance.sample(sources, self.chance.randint(1, min(3, len(sources))))

    def topology(self):
        lanes = {
            f"lane{index}": {"device": "cpu", "threads": 1} for index in range(self.chance.randint(1, 3))
        }
        stages = {}
        for node in self.nodes.values():
            inputs = {"tag": "request:tag"}
            for name, wired in node.inputs.items():
                on_missing = "fail" if wired.required and wired.default is None else None
                inputs[name] = {"from": wired.sources, "default": wired.default, "on_missing": on_missing}
            stages[node.name] = {
                "runner": node.name,
                "lane": self.chance.choice(list(lanes)),
                "max_batch": self.chance.randint(1, 3),
                "inputs": inputs,
                **{
                    key: {"from": source, "equals": equals}
                    for key, (source, equals) in node.conditions.items()
                },
            }
        runners = msr.StageRegistry(runner_of(node, self) for node in self.nodes.values())
        return config_of(stages, self.terminals, lanes), runners

    def begin(self, node, tag):
        self.begun.add((tag, node.name))
        self.strike(node, tag, "begin")

    def end(self, node, tag):
        self.strike(node, tag, "end")
        return node.own(tag)

    def strike(self, node, tag, moment):
        if self.mishaps.get(tag) == (node.name, moment):
            self.struck.add(tag)
            if tag not in self.cancels:
                raise OSError("injected")
            self.cancels[tag].cancel()


async def read(channel):
    chunks = []
    try:
        async for chunk in channel:
            chunks.append(chunk)
    except msr.RequestFailed:
        pass
    return "".join(chunks)


async def one_request(world, engine, tag, seen):
    chance = random.Random(tag)
    fields = {"tag": tag, "text": "one two ", "extra": "extra ", "flag": chance.random() < 0.6, "word": "a"}
    fields = {k: v for k, v in fields.items() if k in engine.fields and (k == "tag" or chance.random() < 0.8)}
    model, names = Model(world.nodes, fields), world.some(list(world.terminals))
    channels = {name: CountingChannel(chance.choice([None, 1, 5])) for name in names}
    route = set().union(*(model.route(world.terminals[name]) for name in names))
    fate = chance.choice(["none", "none", "none", "fault", "cancel", "early cancel", "refuse"])
    victim = chance.choice(sorted(route) or [None])
    if fate in ("fault", "cancel", "refuse"):
        world.mishaps[tag] = (victim, "refuse" if fate == "refuse" else chance.choice(["begin", "end"]))
    if fate == "cancel":
        world.cancels[tag] = channels[names[0]]
    refuses = fate == "refuse" and victim is not None and world.nodes[victim].form == "IStage"
    feeds = {name: msr.StreamChannel() for name in fields if name != "tag" and chance.random() < 0.3}
    payload = {f"request:{name}": feeds.get(name, value) for name, value in fields.items()}
    reachable = all(any(map(model.available, world.terminals[name])) for name in names)
    if not reachable or (refuses and model.sure(f"{victim}:text")):
        with pytest.raises(msr.Refused, match="injected" if reachable else "cannot be reached"):
            engine.submit(payload, msr.Sinks(**channels))
        return
    request = engine.submit(payload, msr.Sinks(**channels))
    if fate == "early cancel":
        request.cancel()
    reading = asyncio.gather(*map(read, channels.values()))
    for name, feed in feeds.items():
        await asyncio.sleep(0)
        feed.push(fields[name]), feed.close()
    received, response = await reading, await request

    assert set(request.route.stages) == route
    skippable = {name for name in route if not model.runs(f"{name}:text")}
    assert set(response.skipped) <= skippable and not any((tag, name) in world.begun for name in skippable)
    for name in (name for name in route if world.nodes[name].form == "IStage"):
        ((reason, prepared),) = world.finishes[request.request_id, name]
        assert not (name in response.skipped and prepared) and (
            reason != "skipped" or name in response.skipped
        )
    assert response.ok or ("injected" in response.error and response.failed_stage == victim)
    assert not response.refused or (refuses and victim not in skippable)
    assert not (refuses and (tag, victim) in world.begun)
    undisturbed = response.ok and fate != "early cancel" and not (fate == "cancel" and tag in world.struck)
    for (name, channel), text in zip(channels.items(), received, strict=True):
        sources = world.terminals[name]
        expected = model.first(sources)
        assert (channel.closes, channel.reason) == (1, response.terminal_reasons[name])
        assert (expected or "").startswith(text)
        if undisturbed:
            assert (text, channel.reason) == (expected or "", "skipped" if expected is None else "completed")
            passed_over = sources[: next((i for i, source in enumerate(sources) if model.runs(source)), None)]
            assert {source.split(":")[0] for source in passed_over} & route <= set(response.skipped)
        seen[channel.reason] += 1


async def one_graph(seed, seen, load=load_here):
    world = World(seed)
    with load(*world.topology()) as engine:
        async with asyncio.timeout(PATIENCE):
            tags = [f"{seed}-{index}" for index in range(world.chance.randint(1, 7))]
            await asyncio.gather(*(one_request(world, engine, tag, seen) for tag in tags))
        status = engine.status()
    assert (status.live, status.pending, sum(status.slots_held.values())) == (0, 0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, GRAPHS, 50))
def test_every_sink_closes_once_with_the_models_text_and_no_skipped_stage_begins(first):
    interval, seen = sys.getswitchinterval(), collections.Counter()
    # Threads then change places inside the executor's critical lines, where races would be.
    sys.setswitchinterval(1e-5)
    try:
        for seed in range(first, first + 50):
            print("seed", seed)
            asyncio.run(one_graph(seed, seen))
    finally:
        sys.setswitchinterval(interval)
    assert set(seen) == set(msr.FinishReason)
