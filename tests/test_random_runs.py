"""Seeded random graphs with `each`, `uses`, templates and calls, against a simple model of their rules.

MSR_GRAPHS=5000 runs more of them.
"""

import asyncio
import collections
import os
import random
import zlib
from collections.abc import AsyncIterator, Iterator

import attrs
import pytest
from toys import (
    BLOCKED,
    DONE,
    MORE,
    PATIENCE,
    TEXT,
    CountingChannel,
    check_times_add_up,
    config_of,
    inject,
    load_here,
    switching_often,
)

import msr_framework as msr

GRAPHS = int(os.environ.get("MSR_GRAPHS", "100"))


@attrs.frozen
class Loaded:
    """A stage that is loaded. A run of it maps each chunk of `a`, and then of `b`, to `fans` chunks."""

    name: str
    style: str
    streams: bool
    fans: int
    #: The stage that it passes each chunk through first, if any.
    callee: str | None


@attrs.frozen
class Place:
    host: Loaded
    #: Input name to how it reads ("from", "each", "template" or "each template") and what.
    inputs: dict


@attrs.frozen
class Config:
    other: msr.Callee | None = None


def mapped(loaded, chunk):
    return [f"{zlib.crc32(f'{loaded.name}{index}{chunk}'.encode()):x}." for index in range(loaded.fans)]


class Worker(msr.IStage):
    def __init__(self, ctx, loaded, world):
        super().__init__(ctx)
        self.loaded, self.world, self.held = loaded, world, set()

    def admit(self, seat):
        self.world.open.add(seat)

    def prepare(self, seat):
        assert seat.slot not in self.held and seat.slot < self.ctx.max_batch
        self.held.add(seat.slot)
        seat.state = {"left": sorted(seat.inputs), "in": collections.deque(), "call": None}

    def step(self, seat):
        state = seat.state
        self.world.reach(seat.request_id)
        if (call := state["call"]) is not None:
            if not call.done():
                return seat.wait()
            state["call"] = None
            return self.emit(seat, call.result().text)
        while state["left"] and not state["in"]:
            source = seat.inputs[state["left"][0]]
            state["in"] += source.read() if self.loaded.streams else filter(None, [source.value])
            if source.ended:
                state["left"].pop(0)
            elif not state["in"]:
                return BLOCKED
        if not state["in"]:
            return DONE
        if self.loaded.callee is None:
            return self.emit(seat, state["in"].popleft())
        state["call"] = self.ctx.config.other.for_seat(seat)(a=state["in"].popleft())
        return seat.wait()

    def emit(self, seat, chunk):
        for piece in mapped(self.loaded, chunk):
            seat.emit("text", piece)
        return MORE

    def finish(self, seat, reason):
        self.held.discard(seat.slot)
        self.world.open.remove(seat)


class CohortWorker(Worker):
    def step_cohort(self, seats):
        answers = []
        for seat in seats:
            try:
                answers.append(self.step(seat))
            except (OSError, msr.RequestFailed) as error:
                answers.append(seat.fail(str(error)) if not seat.abandon.requested else MORE)
        return answers


def function_of(loaded):
    def plain(a: Iterator[str], b: Iterator[str] = (), *, other: msr.Callee | None = None) -> Iterator[str]:
        for chunk in (chunk for source in (a, b) for chunk in source):
            yield from mapped(loaded, "".join(other(a=chunk).stream("text")) if other else chunk)

    async def gathering(a: str, b: str = "", *, other: msr.Callee | None = None) -> AsyncIterator[str]:
        given = [text for text in (a, b) if text]
        if other:
            given = [reply.text for reply in await asyncio.gather(*(other(a=text) for text in given))]
        for piece in (piece for chunk in given for piece in mapped(loaded, chunk)):
            yield piece

    return msr.stage(plain if loaded.streams else gathering, name=loaded.name)


class Unpaired(Exception):
    pass


class World:
    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        self.open, self.mishaps, self.struck = set(), {}, set()
        self.places = {}
        count = chance.randint(2, 6)
        for index in range(count):
            name, hosts = f"n{index}", [place.host for place in self.places.values()]
            if hosts and chance.random() < 0.4:
                host = chance.choice(hosts)
            else:
                # Any stage, so that some graphs have rings and waits that the check has to refuse.
                callee = f"n{chance.randrange(count)}" if chance.random() < 0.35 else None
                style = chance.choice(["step", "step_cohort", "function"])
                host = Loaded(name, style, chance.random() < 0.6, chance.choice([1, 1, 1, 2, 0]), callee)
            sources = ["request", *self.places][-3:]
            ways = ["from", "from", "from", "each", "each", "template", "each template"]
            inputs = {
                key: (chance.choice(ways), chance.choice(sources)) for key in "ab"[: chance.randint(1, 2)]
            }
            self.places[name] = Place(host, inputs)

    def topology(self):
        lanes = {f"l{index}": {"device": "cpu", "threads": 1} for index in range(self.chance.randint(1, 3))}
        stages, runners = {}, msr.StageRegistry()
        for name, place in self.places.items():
            stage = stages[name] = {"inputs": {key: wire(*how) for key, how in place.inputs.items()}}
            if place.host.name != name:
                stage["uses"] = place.host.name
                continue
            stage.update(
                runner=name, lane=self.chance.choice(list(lanes)), config={"other": place.host.callee}
            )
            stage["max_batch"] = self.chance.choice([1, 1, 2, 3])
            runners.add(self.runner(place.host))
        return config_of(stages, {name: f"{name}:text" for name in stages}, lanes), runners

    def runner(self, loaded):
        if loaded.style == "function":
            return function_of(loaded)
        return msr.Runner(
            loaded.name,
            build=lambda ctx: (Worker if loaded.style == "step" else CohortWorker)(ctx, loaded, self),
            inputs={key: msr.Input("text", loaded.streams, optional=key == "b") for key in "ab"},
            ports=TEXT,
            config=Config,
            batches=True,
        )

    def reach(self, request_id):
        if mishap := self.mishaps.get(request_id):
            mishap[0] -= 1
            if mishap[0] == 0:
                self.struck.add(request_id)
                mishap[1]()

    # The model of the rules

    def one_run(self, loaded, inputs):
        chunks = [
            c for given in inputs for c in (given if loaded.streams else filter(None, ["".join(given)]))
        ]
        if loaded.callee:
            chunks = ["".join(self.one_run(self.places[loaded.callee].host, [[c]])) for c in chunks]
        return [piece for chunk in chunks for piece in mapped(loaded, chunk)]

    def is_listed(self, name):
        if name == "request":
            return any(
                s == name and "each" in way for p in self.places.values() for way, s in p.inputs.values()
            )
        return any("each" in way for way, _ in self.places[name].inputs.values())

    def expected(self, name, given):
        if name == "request":
            return given
        place, values, items = self.places[name], {}, {}
        for key, (way, source) in place.inputs.items():
            chunks = self.expected(source, given)
            if "each" in way:
                items[key] = [f"<{chunk}>" for chunk in chunks] if "template" in way else chunks
            values[key] = (
                ["<" + ("\n" * self.is_listed(source)).join(chunks) + ">"] if way == "template" else chunks
            )
        if not items:
            return self.one_run(place.host, values.values())
        if len(set(map(len, items.values()))) > 1:
            raise Unpaired
        rows = (
            {key: [item] for key, item in zip(items, row, strict=True)}
            for row in zip(*items.values(), strict=True)
        )
        return ["".join(out) for row in rows if (out := self.one_run(place.host, (values | row).values()))]


def wire(way, source):
    source = f"{source}:text"
    return {
        "from": source,
        "each": {"each": source},
        "template": {"template": f"<{{{source}}}>"},
        "each template": {"each": source, "template": "<{item}>"},
    }[way]


async def read(channel, slow):
    chunks = []
    try:
        async for chunk in channel:
            chunks.append(chunk)
            if slow and len(chunks) < 4:
                await asyncio.sleep(0.002)
    except msr.RequestFailed:
        pass
    return chunks


async def one_request(world, engine, chance):
    fate = chance.choice(["none", "none", "none", "fault", "cancel", "early cancel"])
    names = chance.sample(list(world.places), chance.randint(1, 2))
    # 100 is past the items that an `each` takes ahead, with the 64 at which their producer pauses.
    given = [f"given{index}." for index in range(chance.choice([0, 1, 3, 3, 100]))]
    if len(given) == 100 and sum(len(place.inputs) for place in world.places.values()) > 5:
        del given[4:]
    channels, feed = (
        {name: CountingChannel(chance.choice([None, 1, 5])) for name in names},
        msr.StreamChannel(),
    )
    as_list = world.is_listed("request") and chance.random() < 0.5
    request = engine.submit({"request:text": given if as_list else feed}, msr.Sinks(**channels))
    if fate in ("fault", "cancel"):
        world.mishaps[request.request_id] = [
            chance.choice([1, 3, 20]),
            inject if fate == "fault" else request.cancel,
        ]
    if fate == "early cancel":
        request.cancel()
    reading = asyncio.gather(*(read(channel, chance.random() < 0.3) for channel in channels.values()))
    for chunk in given:
        await asyncio.sleep(0)
        feed.push(chunk)
    feed.close()
    received, response = await reading, await request
    check_times_add_up(request)

    for name, channel in channels.items():
        assert (channel.closes, channel.reason) == (1, response.terminal_reasons[name])
    disturbed = request.request_id in world.struck or fate == "early cancel"
    try:
        expected = [world.expected(name, given) for name in names]
    except Unpaired:
        assert disturbed or "are paired" in response.error
        return
    assert response.ok != (fate == "fault" and disturbed), response.error
    assert response.ok or "injected" in response.error
    for channel, chunks, wanted in zip(channels.values(), received, expected, strict=True):
        assert disturbed or channel.reason == "completed"
        assert chunks == (wanted if channel.reason == "completed" else wanted[: len(chunks)])


async def one_graph(seed, load=load_here):
    world = World(seed)
    try:
        engine = load(*world.topology())
    except msr.TopologyError as error:
        assert all("in a ring" in problem or "could deadlock" in problem for problem in error.problems)
        return False
    with engine:
        chances = [random.Random(f"{seed}.{index}") for index in range(world.chance.randint(1, 5))]
        async with asyncio.timeout(PATIENCE):
            await asyncio.gather(*(one_request(world, engine, chance) for chance in chances))
        status = engine.status()
    assert (status.live, status.pending, sum(status.slots_held.values())) == (0, 0, 0)
    # A run that was admitted just as its request ended never starts, and so gets no `finish`.
    assert all(seat.abandon.requested and not seat.prepared for seat in world.open)
    return True


@pytest.mark.parametrize("first", range(0, GRAPHS, 50))
def test_order_holds_every_sink_closes_once_and_no_slot_stays_held(first):
    loaded = 0
    with switching_often():
        for seed in range(first, first + 50):
            print("seed", seed)
            loaded += asyncio.run(one_graph(seed))
    assert loaded >= 15
