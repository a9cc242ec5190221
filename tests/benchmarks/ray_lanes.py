"""A lane in a Ray actor on this machine, beside one in a thread and a bare call of an actor."""

from functools import partial

import lanes
import torch
from measure import in_turns, report

import msr_framework as msr
from msr_framework._topology.config import parse


class Bare:
    def answer(self, chunk):
        return chunk if isinstance(chunk, str) else str(chunk.sum().item())


def main():
    topology = {
        "schema_version": 1,
        "stages": {"a": {"runner": f"{lanes.__file__}:relay", "inputs": {"x": "request:x"}}},
        "terminals": {"a": "a:x"},
        "lanes": {"a": {"device": "cpu", "threads": 1, "ray": {}}},
    }
    with lanes.load("relay", "x", False) as thread, msr.Engine.load(parse(topology)) as on_ray:
        # Only now, so that it is the Ray that the lane has started.
        import ray

        actor, calls = ray.remote(Bare).remote(), []
        bare = partial(
            lanes.median_trip, lambda it: calls.append(actor.answer.remote(it)), lambda: ray.get(calls.pop())
        )
        rows = []
        for name, chunk, trips in (("a word", "word", 300), ("16 MB", torch.rand(4_000_000), 6)):
            ways = {
                "thread": partial(lanes.through, thread, chunk, trips),
                "on Ray": partial(lanes.through, on_ray, chunk, trips),
                # Ray moves an array without a copy into a pickle.
                "bare actor": partial(bare, chunk if isinstance(chunk, str) else chunk.numpy(), trips),
            }
            rows.append({"chunk": name} | {f"{way} ms": trip * 1e3 for way, trip in in_turns(ways).items()})
    report("ray_lanes", rows)


if __name__ == "__main__":
    main()
