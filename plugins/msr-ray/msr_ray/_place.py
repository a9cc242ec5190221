"""`lanes.NAME.ray`: what a lane asks of Ray, and which Ray it gets."""

import logging
import math
import os
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import cast

import attrs
from attrs import validators

import msr_framework as msr
from msr_ray._local import share
from msr_ray._loopback import local_ray, private

_AMOUNT = validators.and_(validators.ge(0.0), validators.lt(math.inf))
#: Replicas start at the same time, and a process has one Ray.
_joining = threading.Lock()
#: Set once this process has started a Ray of its own.
_own = threading.Event()


@attrs.frozen(kw_only=True)
class OnRay(msr.Place):
    """Runs the lane in Ray actors."""

    replicas: int = attrs.field(default=1, validator=[validators.ge(1), validators.le(1000)])
    num_cpus: float = attrs.field(default=0.0, validator=_AMOUNT)
    num_gpus: float = attrs.field(default=0.0, validator=_AMOUNT)
    resources: Mapping[str, float] = attrs.field(
        factory=dict, validator=validators.deep_mapping(value_validator=_AMOUNT)
    )
    start_timeout: float = attrs.field(default=120.0, validator=[validators.gt(0), validators.le(86_400)])

    def __attrs_post_init__(self) -> None:
        if {"CPU", "GPU"} & self.resources.keys():
            raise ValueError("resources cannot name CPU or GPU; use num_cpus and num_gpus")

    def replica_count(self) -> int:
        return self.replicas

    def start(self, lane: str) -> msr.Link:
        _join_ray()
        import ray

        from msr_ray._actor import start_actor

        asked = {"CPU": self.num_cpus, "GPU": self.num_gpus, **self.resources}
        # A cluster may yet grow to fit, but this machine will not.
        if _own.is_set():
            for name, amount in asked.items():
                share(name, amount, ray.cluster_resources().get(name, 0), self.replicas)
        try:
            return start_actor(lane, asked, self.start_timeout)
        except TimeoutError:
            needs = ", ".join(f"{amount:g} {name}" for name, amount in asked.items() if amount)
            raise msr.LoadError(
                f"Ray started no actor{needs and ' with ' + needs} in {self.start_timeout:g} s; "
                f"see `ray status`, or raise lanes.{lane}.ray.start_timeout"
            ) from None


def _join_ray() -> None:
    """The Ray that this process is already part of, or else the one in RAY_ADDRESS, or else its own."""
    with _joining:
        if "ray" in sys.modules and sys.modules["ray"].is_initialized():
            return
        joined: Future[None] = Future()
        threading.Thread(target=_keep_ray, args=[joined], name="msr-ray", daemon=True).start()
        joined.result()


def _keep_ray(joined: Future[None]) -> None:
    """Linux ends Ray's processes with the thread that started them, so this one lasts until the exit."""
    # Ray would print its autoscaler's notices among a command's results.
    os.environ.setdefault("RAY_SCHEDULER_EVENTS", "0")
    address = os.environ.get("RAY_ADDRESS", "")
    # To Ray, "local" means a new Ray too, but with its own defaults.
    is_own = address in ("", "local")
    try:
        with local_ray() if is_own else _cluster(address):
            _report_deaths_on_stderr()
            if is_own:
                _own.set()
            joined.set_result(None)
            threading.Event().wait()
    except Exception as error:
        joined.set_exception(error)


def _cluster(address: str) -> AbstractContextManager[object]:
    import ray

    try:
        return cast(AbstractContextManager[object], ray.init(address, logging_level=logging.ERROR))
    except Exception as error:
        raise msr.LoadError(f"cannot join the Ray cluster at RAY_ADDRESS={address}: {error}") from error


def _report_deaths_on_stderr() -> None:
    """Ray tells of a dead worker on standard output, where a batch has its results, and has no setting."""
    from ray._private import worker

    show = private(worker, name := "print_to_stdstream")
    setattr(worker, name, lambda data, **options: show(data | {"is_err": True}, **options))
