"""`msr serve --replicas`: replicas on a Ray that lives as long as the command."""

import contextlib
import ipaddress
import logging
import math
import os
import signal
import time
from collections.abc import Callable, Mapping
from typing import Any

import msr_framework as msr
from msr_ray._loopback import local_ray

_APPLICATION = "msr"


def serve_replicas(
    arguments: Mapping[str, Any],
    *,
    host: str,
    port: int,
    api_key: str | None,
    replicas: int,
    cpus: float | None,
    gpus: float | None,
    on_ready: Callable[[], None],
) -> None:
    """Serve until Ctrl-C or SIGTERM, then drain. `arguments` are those of `msr_ray.app`."""
    if api_key is not None:
        os.environ["MSR_API_KEY"] = api_key
    loopback = ipaddress.ip_address(host).is_loopback
    check_key(os.environ.get("MSR_API_KEY"), arguments.get("no_key") or loopback)
    with local_ray():
        import ray
        from ray import serve

        from msr_ray._deployment import Arguments, bind

        # Ray's own handler would exit without draining.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        resources = ray.cluster_resources()
        application = bind(
            Arguments.model_validate(arguments),
            local_ray=True,
            loopback=loopback,
            num_replicas=replicas,
            ray_actor_options={
                "num_cpus": share("CPU", cpus, resources.get("CPU", 0), replicas),
                "num_gpus": share("GPU", gpus, resources.get("GPU", 0), replicas),
            },
            max_constructor_retry_count=1,
        )
        _deploy(application, host, port)
        try:
            on_ready()
            while True:
                time.sleep(3600)
        finally:
            # Ray would end a replica without a word to its clients. The proxy still carries their answers.
            with contextlib.suppress(Exception):  # A replica that has died has nothing to drain.
                serve.get_app_handle(_APPLICATION).broadcast("drain").results(
                    timeout_s=40, return_exceptions=True
                )
            serve.delete(_APPLICATION)


def check_key(key: str | None, may_lack: object) -> None:
    if key is None and not may_lack:
        raise msr.LoadError(
            "anyone who reaches the server could use it; set MSR_API_KEY, or allow that with no_key: true"
        )


def _deploy(application: Any, host: str, port: int) -> None:
    from ray import serve

    # Serve sets this logger's level anew on each call.
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
    try:
        # The controller would print a traceback for a user's mistake. Replicas report their own faults.
        serve.start(http_options={"host": host, "port": port}, logging_config={"log_level": "CRITICAL"})
        serve.run(application, name=_APPLICATION, logging_config={"log_level": "WARNING"})
    except RuntimeError as error:
        status = serve.status().applications.get(_APPLICATION)
        traces = [deployment.message for deployment in status.deployments.values()] if status else []
        cause = "\n".join(traces).rpartition("LoadError: ")[2].strip() or error
        raise msr.LoadError(f"the replicas did not start: {cause}") from error


def share(name: str, asked: float | None, total: float, replicas: int) -> float:
    """What each replica gets. Ray would wait for ever for more than there is."""
    if asked is None:
        if not total or total >= replicas:
            return total // replicas
        return math.floor(10_000 / math.ceil(replicas / total)) / 10_000
    if asked > 1 and asked % 1:
        raise msr.LoadError(f"a replica takes a fraction of one {name} or a whole number, not {asked:g}")
    # A fraction of a device cannot span two.
    room = math.inf if not asked else total // asked if asked >= 1 else total * math.floor(1 / asked)
    if room < replicas:
        raise msr.LoadError(f"this machine has {total:g} of {name}, with no room for {replicas} x {asked:g}")
    return asked
