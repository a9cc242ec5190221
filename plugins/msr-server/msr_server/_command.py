"""The `serve` verb."""

import argparse
import contextlib
import importlib
import importlib.util
import ipaddress
import logging
import math
import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any

import msr_framework as msr
from msr_server import _limits
from msr_server._loading import check_topologies, load_engines


class _CannotStart(Exception):
    pass


def serve(arguments: list[str]) -> int:
    """Serve topologies over OpenAI's API, with a playground."""
    options = _parser().parse_args(arguments)
    _log_to_stderr()
    # uvicorn raises the signal again once it has drained, which must unwind and close the engines.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _start(options)
    except (_CannotStart, msr.TopologyError, msr.LoadError) as error:
        print(f"msr serve: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        pass
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("msr serve", description=serve.__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("topologies", nargs="+", metavar="TOPOLOGY", help="a name or a path; each is a model of that name")
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=_number(int, 0, 65535), default=8000, help="0 takes a free one (default: %(default)s)")
    add(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change every topology that has this stage or lane, like stages.llm.max_batch=4",
    )
    add(
        "--api-key",
        default=os.environ.get("MSR_API_KEY"),
        metavar="KEY",
        help="required on every /v1 route (default: the variable MSR_API_KEY)",
    )
    add(
        "--max-pending",
        type=_number(int, 0),
        default=_limits.MAX_PENDING,
        metavar="N",
        help="requests that may wait for a model; more get 429 (default: %(default)s)",
    )
    add = parser.add_argument_group("replicas, with the plugin msr-ray").add_argument
    add("--replicas", type=_number(int, 1), metavar="N", help="run this many copies on a local Ray")
    add("--cpus-per-replica", type=_number(float, 0), metavar="N", help="default: an even share")
    add("--gpus-per-replica", type=_number(float, 0), metavar="N", help="default: an even share")
    return parser


def _number(kind: type[float], least: int, most: float = math.inf) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if least <= (value := kind(text)) <= most and value != math.inf:
                return value
        bounds = f"{least} or more" if most == math.inf else f"from {least} to {most}"
        raise argparse.ArgumentTypeError(f"{text!r} is not a {'whole ' * (kind is int)}number, {bounds}")

    return parse


def _log_to_stderr() -> None:
    logging.basicConfig(format="%(message)s")
    for name in ("msr_framework", "uvicorn.access"):
        logging.getLogger(name).setLevel(logging.INFO)


def _start(options: argparse.Namespace) -> None:
    _check_options(options)
    overrides = msr.parse_overrides(options.set)
    names = list(check_topologies(options.topologies, overrides))
    # Before the weights load, so that a port in use is reported at once.
    with _listen(options.host, options.port) as listener:
        host, port = listener.getsockname()[:2]
        loopback = ipaddress.ip_address(host).is_loopback
        if not loopback and options.api_key is None:
            print(f"msr serve: without --api-key, anyone who reaches {host} can use this", file=sys.stderr)

        def announce() -> None:
            address = f"[{host}]" if ":" in host else host
            print(f"Serving {', '.join(names)} at http://{address}:{port}", file=sys.stderr, flush=True)

        if options.replicas is None:
            _serve_here(options, overrides, listener, loopback, announce)
            return
    importlib.import_module("msr_ray").serve_replicas(
        {"topologies": options.topologies, "overrides": overrides, "max_pending": options.max_pending},
        host=host,
        port=port,
        api_key=options.api_key,
        replicas=options.replicas,
        cpus=options.cpus_per_replica,
        gpus=options.gpus_per_replica,
        on_ready=announce,
    )


def _check_options(options: argparse.Namespace) -> None:
    key = options.api_key
    if key is not None and not (key and all("!" <= character <= "~" for character in key)):
        raise _CannotStart("the API key must be visible ASCII characters, and not empty")
    if options.replicas is None:
        if options.cpus_per_replica is not None or options.gpus_per_replica is not None:
            raise _CannotStart("--cpus-per-replica and --gpus-per-replica need --replicas")
    elif importlib.util.find_spec("msr_ray") is None:
        raise _CannotStart("--replicas needs the plugin msr-ray; in a clone: pip install plugins/msr-ray")


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        raise _CannotStart(f"cannot listen on {host}, port {port}: {error}") from error
    # Connections inherit this. Without it, a token could wait for the one before to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _serve_here(
    options: argparse.Namespace,
    overrides: dict[str, Any],
    listener: socket.socket,
    loopback: bool,
    announce: Callable[[], None],
) -> None:
    import uvicorn

    from msr_server._app import build_app

    engines = load_engines(options.topologies, overrides, max_pending=options.max_pending)
    try:
        config = uvicorn.Config(
            build_app(
                engines,
                api_key=options.api_key,
                max_pending=options.max_pending,
                loopback=loopback,
                replica=None,
            ),
            log_config=None,
            lifespan="off",
            ws="none",
            server_header=False,
            timeout_graceful_shutdown=_limits.DRAIN_SECONDS,
        )
        announce()
        uvicorn.Server(config).run([listener])
    finally:
        for engine in engines.values():
            engine.close()
