"""The options that this plugin adds to `msr serve`."""

import argparse
import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import msr_framework as msr
import msr_server
from msr_ray._local import serve_replicas


class Replicas(msr_server.Extension):
    def add_options(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument_group("replicas, from the plugin msr-ray").add_argument
        add("--replicas", type=_number(int, 1), metavar="N", help="run this many copies on a local Ray")
        add("--cpus-per-replica", type=_number(float, 0), metavar="N", help="default: an even share")
        add("--gpus-per-replica", type=_number(float, 0), metavar="N", help="default: an even share")

    def launcher(self, options: Mapping[str, Any]) -> Callable[[msr_server.Launch], None] | None:
        replicas, cpus, gpus = options["replicas"], options["cpus_per_replica"], options["gpus_per_replica"]
        if replicas is None:
            if cpus is not None or gpus is not None:
                raise msr.LoadError("--cpus-per-replica and --gpus-per-replica need --replicas")
            return None
        return lambda launch: serve_replicas(
            # Beyond loopback, the command has come this far with no key only by --no-key.
            {"topologies": launch.topologies, "overrides": launch.overrides, "no_key": launch.api_key is None}
            | {"log_level": launch.log_level, "log_format": launch.log_format}
            | launch.app_arguments,
            host=launch.host,
            port=launch.port,
            api_key=launch.api_key,
            replicas=replicas,
            cpus=cpus,
            gpus=gpus,
            on_ready=launch.on_ready,
        )


def _number(kind: type[float], least: int) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if least <= (value := kind(text)) < math.inf:
                return value
        whole = "whole " * (kind is int)
        raise argparse.ArgumentTypeError(f"{text!r} is not a {whole}number, {least} or more")

    return parse
