"""The seeded random graphs of the other three files, with lanes that are moved, and killed, at random.

MSR_GRAPHS=5000 runs more of them.
"""

import asyncio
import collections
import json
import os
import random
import re
import threading
import time
from concurrent.futures import Future

import attrs
import psutil
import pytest
import test_random_branches
import test_random_graphs
import test_random_runs
from toys import PATIENCE, CountingChannel, check_times_add_up, config_of, eventually, switching_often

import msr_framework as msr
from msr_framework._topology.config import to_raw

GRAPHS = int(os.environ.get("MSR_GRAPHS", "100")) // 5


@pytest.mark.parametrize("kind", ["graphs", "runs", "branches"])
def test_the_rules_hold_wherever_a_plugin_places_the_lanes(threaded, kind):
    """The far sides are threads here, since these graphs' stages report to their test."""
    for seed in range(GRAPHS):
        print("seed", seed)
        chance = random.Random(seed)

        def load(config, runners, chance=chance):
            moved = [lane for lane in config.lanes if chance.random() < 0.7] or [
                "".join(list(config.lanes)[:1])
            ]
            return threaded.load(
                config, runners, {lane: {"replicas": chance.choice([1, 1, 2])} for lane in moved}
            )

        with switching_often():
            if kind == "branches":
                asyncio.run(test_random_branches.one_graph(seed, collections.Counter(), load))
            else:
                asyncio.run(globals()[f"test_random_{kind}"].one_graph(seed, load))


class Forest:
    """Many graphs as one topology, since a process takes seconds to start. Each process makes it anew."""

    LANES = ("here", "one", "two")

    def __init__(self, first, count=16):
        self.worlds, self.runners, self.stages = {}, {}, {}
        chance = random.Random(first)
        for seed in range(first, first + count):
            world = (test_random_runs if seed % 2 else test_random_graphs).World(seed)
            world.soon = self.soon
            config, runners = world.topology()
            try:
                msr.MultiStageRuntime.check_loadable(config, runners)
            except msr.TopologyError:
                continue
            self.worlds[f"g{seed}"], lanes = world, {lane: chance.choice(self.LANES) for lane in config.lanes}
            self.runners |= {f"g{seed}{runner.name}": runner for runner in runners}
            text = re.sub(r"\bn\d\b", rf"g{seed}\g<0>", json.dumps(to_raw(config.stages)))
            for name, stage in json.loads(text.replace("request:text", f"request:g{seed}")).items():
                own = (
                    {"runner": f"forest.py:{name}", "lane": lanes[stage["lane"]]} if "runner" in stage else {}
                )
                self.stages[name] = stage | own

    @staticmethod
    def soon():
        threading.Timer(0, (future := Future()).set_result, [None]).start()
        return future

    def load(self, folder, first):
        source = f"from test_random_lanes import Forest\nglobals().update(Forest({first}).runners)\n"
        (folder / "forest.py").write_text(source)
        lanes = {lane: {"device": "cpu", "threads": 1, "process": lane != "here"} for lane in self.LANES}
        config = config_of(self.stages, {name: f"{name}:text" for name in self.stages}, lanes)
        return msr.Engine.load(attrs.evolve(config, path=folder / "topology.toml"))

    async def one_request(self, engine, chance):
        """Gives the error, if it failed because a lane was lost."""
        graph = chance.choice(list(self.worlds))
        world, given = self.worlds[graph], [f"given{index}." for index in range(chance.choice([0, 1, 4]))]
        has_runs = isinstance(world, test_random_runs.World)
        names = list(world.places if has_runs else world.nodes)
        channels = {
            name: CountingChannel(chance.choice([None, 1, 5]))
            for name in chance.sample(names, min(2, len(names)))
        }
        sinks, feed = msr.Sinks(**{graph + name: it for name, it in channels.items()}), msr.StreamChannel()
        request = engine.submit({f"request:{graph}": feed}, sinks)
        reading = asyncio.gather(
            *(test_random_runs.read(it, chance.random() < 0.3) for it in channels.values())
        )
        for chunk in given:
            await asyncio.sleep(chance.random() / 200)
            feed.push(chunk)
        feed.close()
        received, response = await reading, await request
        check_times_add_up(request)
        for name, channel in channels.items():
            assert (channel.closes, channel.reason) == (1, response.terminal_reasons[graph + name])
        try:
            expected = [
                world.expected(name, *[request.request_id] * (not has_runs), given) for name in channels
            ]
        except test_random_runs.Unpaired:
            assert re.search("are paired|was lost", response.error)
            return response.error if "was lost" in response.error else ""
        for channel, chunks, wanted in zip(channels.values(), received, expected, strict=True):
            assert not response.ok or channel.reason == "completed"
            assert chunks == (wanted if channel.reason == "completed" else wanted[: len(chunks)])
        if not response.ok:
            lane = engine.config.lane_of(response.failed_stage)
            assert (
                f"'{response.failed_stage}' failed: lane '{lane}' was lost: its process was killed"
                in response.error
            )
        return response.error

    async def crowd(self, engine, seed, goes_on):
        async def client(chance):
            errors = [await self.one_request(engine, chance) for _ in range(3)]
            while goes_on():
                errors.append(await self.one_request(engine, chance))
            return errors

        async with asyncio.timeout(PATIENCE):
            done = await asyncio.gather(*(client(random.Random(f"{seed}.{index}")) for index in range(12)))
        return [error for errors in done for error in errors]


@pytest.mark.parametrize("first", range(0, GRAPHS, 20))
def test_every_sink_closes_once_while_processes_are_killed_and_later_requests_succeed(tmp_path, first):
    forest, chance, lost = Forest(first), random.Random(first), []
    with forest.load(tmp_path, first) as engine:
        assert not any(asyncio.run(forest.crowd(engine, "before", lambda: False)))
        for round in range(3):
            children = [it for it in psutil.Process().children() if "msr-lane-" in " ".join(it.cmdline())]
            victim = chance.choice(sorted(children, key=lambda it: it.cmdline()[-2]))
            killer = threading.Timer(chance.uniform(0.02, 0.3), victim.kill)
            killer.start()
            until = time.monotonic() + 0.4
            lost += filter(
                None, asyncio.run(forest.crowd(engine, round, lambda until=until: time.monotonic() < until))
            )
            killer.join()
            eventually(lambda round=round: sum(it.restarts for it in engine.status().lanes.values()) > round)
        assert not any(asyncio.run(forest.crowd(engine, "after", lambda: False)))
        status = engine.status()
    assert lost and (status.live, status.pending, sum(status.slots_held.values())) == (0, 0, 0)
