"""Starting a Ray that listens only on loopback and asks nothing of any other host."""

import contextlib
import logging
import os
import secrets
import sys
from collections.abc import Iterator
from typing import Any

import msr_framework as msr

_ENVIRONMENT = {
    # Despite its name, this works on Linux too. Without it, Ray swaps 127.0.0.1 for the address that routes
    # to a public DNS server, and then listens on every interface.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Or a late call from some thread, once this Ray has stopped, would start another.
    "RAY_ENABLE_AUTO_CONNECT": "0",
    # Each of these would open replicas' own ports on every interface.
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "0",
}


@contextlib.contextmanager
def local_ray() -> Iterator[None]:
    if "ray" in sys.modules:
        raise msr.LoadError("Ray was imported before msr-ray could confine it to loopback")
    # Ray's ports run code for whoever connects, which must not include the machine's other users.
    os.environ.update(_ENVIRONMENT, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    # Ray warns of its own use of names that it has deprecated.
    os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning")
    import ray
    from ray._private.node import Node

    # Even with the dashboard and usage statistics off, this process probes three clouds' metadata addresses.
    # Ray has no setting for that, and Serve does not need the process.
    private(Node, name := "start_api_server")
    setattr(Node, name, lambda *_, **__: None)
    try:
        ray.init(
            # Never a cluster that RAY_ADDRESS or an earlier `ray start` names.
            address="local",
            include_dashboard=False,
            # On finding a TPU, Ray would ask Google's metadata server about it.
            resources={"TPU": 0},
            # Only large request bodies and chunks pass through it, and the default is 30% of the memory.
            object_store_memory=1 << 30,
            logging_level=logging.ERROR,
        )
        yield
    finally:
        ray.shutdown()


def confine_replica() -> None:
    """Once built, a replica opens a gRPC port on every interface, and Ray has no setting for the address."""
    from ray.serve._private import replica

    name = "add_port_to_grpc_server"
    add_port = private(replica, name)
    setattr(replica, name, lambda server, _: add_port(server, "127.0.0.1:0"))


def private(owner: object, name: str) -> Any:
    """Replacing a name that Ray no longer uses would change nothing, in silence."""
    if name not in vars(owner):
        raise msr.LoadError(f"this release of Ray has no {name}, which msr-ray needs to replace")
    return vars(owner)[name]
