"""The `wyoming` verb."""

import argparse
import contextlib
import ipaddress
import logging
import re
import signal
import socket
import sys

import msr_framework as msr


def wyoming(arguments: list[str]) -> int:
    """Serve transcription and speech to Home Assistant, over the Wyoming protocol."""
    options = _parse(arguments)
    overrides = msr.parse_overrides(options.set)
    # Every `msr` command imports this file, and only this one needs these.
    from msr_server import load_engines
    from msr_wyoming._offers import Offers
    from msr_wyoming._server import Server

    logging.basicConfig(format="%(message)s")
    logging.getLogger("msr_framework").setLevel(logging.INFO)
    with contextlib.ExitStack() as stack:
        # Before the weights load, so that a port in use is reported at once.
        listener = stack.enter_context(_listen(options.host, options.port))
        engines = load_engines(options.topologies, overrides, max_pending=options.max_clients)
        for engine in engines.values():
            stack.enter_context(engine)
        server = Server(Offers(engines, options.language or ["en"]), options.max_clients)
        server.run(listener, [signal.SIGINT, signal.SIGTERM], lambda: _say_where(list(engines), listener))
    return 0


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("msr wyoming", description=wyoming.__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("topologies", nargs="+", metavar="TOPOLOGY", help="a name or a path; it transcribes, speaks or both")
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=10300, help="0 takes a free one (default: %(default)s)")
    add(
        "--language",
        action="append",
        default=[],
        metavar="TAG",
        help="a language to offer, like de or pt-BR; repeat it for several (default: en)",
    )
    add(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change every topology that has this stage or lane, like stages.asr.max_batch=4",
    )
    add("--max-clients", type=int, default=32, metavar="N", help="open connections (default: %(default)s)")
    options = parser.parse_args(arguments)
    if not options.host:
        # A socket takes that for every address, and a variable that is unset is no such wish.
        parser.error("--host is empty; for every address, give 0.0.0.0")
    if options.max_clients < 1:
        parser.error(f"--max-clients is 1 or more, not {options.max_clients}")
    for tag in options.language:
        if not re.fullmatch(r"[a-z]{2,3}([-_][A-Za-z0-9]{2,8})*", tag):
            parser.error(f"--language takes one tag, like de or pt-BR, and not {tag!r}")
    return options


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError, TypeError) as error:
        raise msr.LoadError(f"cannot listen on {host}, port {port}: {error}") from error


def _say_where(names: list[str], listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    if not ipaddress.ip_address(host).is_loopback:
        print(f"Wyoming has no key and no encryption: anyone who reaches {host} can use it", file=sys.stderr)
    address = f"[{host}]" if ":" in host else host
    print(f"Serving {', '.join(names)} at tcp://{address}:{port}", file=sys.stderr, flush=True)
