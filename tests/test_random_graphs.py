"""Seeded random graphs and requests. MSR_GRAPHS=5000 runs more of them."""

import asyncio
import collections
import os
import random
from concurrent.futures import Future

import attrs
import pytest
from toys import (
    BLOCKED,
    DONE,
    MORE,
    PATIENCE,
    CountingChannel,
    check_times_add_up,
    config_of,
    inject,
    load_here,
    switching_often,
)

import msr_framework as msr

GRAPHS = int(os.environ.get("MSR_GRAPHS", "150"))


@attrs.frozen
class Node:
    name: str
    #: Input name to its source, and whether it streams.
    inputs: dict
    #: How many chunks it adds of its own. 70 is past the 64 at which a producer pauses.
    adds: int
    habit: str
    together: bool


class Relay(msr.IStage):
    """Passes on each input in turn, then adds chunks of its own. Its habit varies how it reads and sleeps."""

    def __init__(self, ctx, node, world):
        super().__init__(ctx)
        self.node, self.world, self.held = node, world, set()

    def prepare(self, seat):
        self.world.expect(
            seat.slot not in self.held and seat.slot < self.ctx.max_batch, "a slot is taken twice"
        )
        self.held.add(seat.slot)
        seat.state = {"left": list(self.node.inputs), "out": collections.deque(), "own": 0, "steps": 0}
        self.world.reach(seat, self.node.name, "prepare")

    def step(self, seat):
        state, habit = seat.state, self.node.habit
        state["steps"] += 1
        self.world.reach(seat, self.node.name, state["steps"])
        if habit == "waits" and state["steps"] % 5 == 1:
            return seat.wait(self.world.soon())
        while state["left"]:
            source = seat.inputs[state["left"][0]]
            if habit == "looks first" and not source.ended:
                state["out"].extend(source.read())
                break
            state["out"].extend(source.read())
            if not source.ended:
                break
            state["left"].pop(0)
        for _ in range(min(len(state["out"]), 1 if habit == "one a step" else 1000)):
            seat.emit("text", state["out"].popleft())
        if state["out"] or state["left"]:
            return MORE if state["out"] else BLOCKED
        if state["own"] == self.node.adds:
            return DONE
        seat.emit("text", f"{self.node.name}.{seat.request_id}.{state['own']}")
        state["own"] += 1
        return MORE

    def finish(self, seat, reason):
        self.held.discard(seat.slot)
        self.world.finishes.append((seat.request_id, self.node.name))
        self.world.reach(seat, self.node.name, "finish")


class CohortRelay(Relay):
    def step_cohort(self, seats):
        answers = []
        for seat in seats:
            try:
                answers.append(self.step(seat))
            except OSError as error:
                answers.append(seat.fail(str(error)))
        return answers


class World:
    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        self.finishes, self.broken, self.mishaps, self.struck = [], [], {}, set()
        self.nodes = {}
        for index in range(chance.randint(1, 6)):
            sources = ["request", *self.nodes][-3:]
            picked = chance.sample(sources, chance.randint(1, min(2, len(sources))))
            inputs = {f"from_{source}": (source, chance.random() < 0.75) for source in picked}
            habit = chance.choice(["plain", "one a step", "looks first", "waits"])
            node = Node(f"n{index}", inputs, chance.choice([0, 1, 3, 70]), habit, chance.random() < 0.5)
            self.nodes[node.name] = node

    def topology(self):
        lanes = {
            f"lane{index}": {"device": "cpu", "threads": 1} for index in range(self.chance.randint(1, 3))
        }
        stages, runners = {}, msr.StageRegistry()
        for node in self.nodes.values():
            stages[node.name] = {
                "runner": node.name,
                "lane": self.chance.choice(list(lanes)),
                "max_batch": self.chance.randint(1, 3),
                "inputs": {name: f"{source}:text" for name, (source, _) in node.inputs.items()},
            }
            runners.add(self.runner(node))
        config = config_of(stages, {name: f"{name}:text" for name in self.nodes}, lanes)
        return config, runners

    def runner(self, node):
        return msr.Runner(
            node.name,
            build=lambda ctx: (CohortRelay if node.together else Relay)(ctx, node, self),
            inputs={name: msr.Input("text", streaming=streams) for name, (_, streams) in node.inputs.items()},
            ports={"text": msr.Port("text")},
            batches=True,
        )

    def expect(self, condition, what):
        if not condition:
            self.broken.append(what)

    def soon(self):
        future = Future()
        self.loop.call_soon_threadsafe(future.set_result, None)
        return future

    def reach(self, seat, stage, point):
        mishap = self.mishaps.get(seat.request_id)
        if mishap and mishap[:2] == (stage, point):
            self.struck.add(seat.request_id)
            mishap[2]()

    def expected(self, name, request_id, given):
        if name == "request":
            return given
        node = self.nodes[name]
        passed = [
            chunk for source, _ in node.inputs.values() for chunk in self.expected(source, request_id, given)
        ]
        return passed + [f"{name}.{request_id}.{index}" for index in range(node.adds)]


async def read(channel, give_up_after):
    chunks = []
    try:
        async for chunk in channel:
            chunks.append(chunk)
            if len(chunks) == give_up_after:
                channel.cancel()
    except msr.RequestFailed:
        pass
    return chunks


async def one_request(world, engine, chance):
    fate = chance.choice(["none", "none", "none", "fault", "cancel", "early cancel", "reader cancels"])
    names = chance.sample(list(world.nodes), chance.randint(1, min(3, len(world.nodes))))
    channels = {name: CountingChannel(chance.choice([None, 1, 5])) for name in names}
    given = [f"given.{index}" for index in range(chance.choice([0, 1, 4]))]
    feed = msr.StreamChannel()
    text = given[0] if len(given) == 1 else feed
    request = engine.submit({"request:text": text}, msr.Sinks(**channels))
    if fate in ("fault", "cancel"):
        point = chance.choice(["prepare", 1, 2, 30, "finish"])
        act = inject if fate == "fault" else request.cancel
        world.mishaps[request.request_id] = (chance.choice(request.route.stages), point, act)
    if fate == "early cancel":
        request.cancel()
    reading = asyncio.gather(*(read(c, 2 if fate == "reader cancels" else None) for c in channels.values()))
    for chunk in given:
        await asyncio.sleep(0)
        feed.push(chunk)
    feed.close()
    received, response = await reading, await request
    check_times_add_up(request)

    struck = request.request_id in world.struck
    assert response.ok != (fate == "fault" and struck), response.error
    assert response.ok or "injected" in response.error
    for (name, channel), chunks in zip(channels.items(), received, strict=True):
        expected = world.expected(name, request.request_id, given)
        assert chunks == expected[: len(chunks)]
        assert (channel.closes, channel.reason) == (1, response.terminal_reasons[name])
        if fate == "none" or (fate in ("fault", "cancel") and not struck):
            assert channel.reason == "completed"
        if channel.reason == "completed" and fate != "reader cancels":
            assert chunks == expected
    return [(request.request_id, stage) for stage in request.route.stages]


async def one_graph(seed, load=load_here):
    world = World(seed)
    world.loop = asyncio.get_running_loop()
    with load(*world.topology()) as engine:
        chances = [random.Random(f"{seed}.{index}") for index in range(world.chance.randint(1, 7))]
        async with asyncio.timeout(PATIENCE):
            seats = await asyncio.gather(*(one_request(world, engine, chance) for chance in chances))
        status = engine.status()
    assert sorted(world.finishes) == sorted(seat for request in seats for seat in request)
    assert (world.broken, status.live, status.pending, sum(status.slots_held.values())) == ([], 0, 0, 0)


@pytest.mark.parametrize("first", range(0, GRAPHS, 50))
def test_no_deadlock_false_stall_lost_chunk_or_missing_finish(first):
    with switching_often():
        for seed in range(first, first + 50):
            print("seed", seed)
            asyncio.run(one_graph(seed))
