"""The `serve` verb."""

import argparse
import contextlib
import ipaddress
import logging
import math
import os
import signal
import socket
import sys
from collections.abc import Callable

import msr_framework as msr
from msr_server import _limits
from msr_server._extensions import Extensions, Launch
from msr_server._loading import check_aliases, check_otlp, check_topologies
from msr_server._requests.origins import read_origins
from msr_server._watching.logs import FORMATS, LEVELS, start_logging

#: For a user who gives an option whose plugin is not installed.
_PLUGIN_OF = dict.fromkeys(["--replicas", "--cpus-per-replica", "--gpus-per-replica"], "msr-ray")


class _CannotStart(Exception):
    pass


def serve(arguments: list[str]) -> int:
    """Serve topologies over HTTP, with OpenAI's API and a playground."""
    extensions = Extensions()
    options = _parse(arguments, extensions)
    start_logging(options.log_level, options.log_format)
    # uvicorn raises the signal again once it has drained, which must unwind and close the engines.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _start(options, extensions)
    except (_CannotStart, msr.TopologyError, msr.LoadError) as error:
        print(f"msr serve: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        pass
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0


def _parse(arguments: list[str], extensions: Extensions) -> argparse.Namespace:
    extensions.add_options(parser := _parser())
    for word in parser.parse_known_args(arguments)[1]:
        if plugin := _PLUGIN_OF.get(flag := word.partition("=")[0]):
            parser.error(f"{flag} needs the plugin {plugin}; in a clone: pip install plugins/{plugin}")
    return parser.parse_args(arguments)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("msr serve", description=serve.__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("topologies", nargs="+", metavar="TOPOLOGY", help="a name or a path; each is a model of that name")
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=_whole(0, 65535), default=8000, help="0 takes a free one (default: %(default)s)")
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
        help="required on every /v1 route and on /metrics (default: the variable MSR_API_KEY)",
    )
    add("--no-key", action="store_true", help="serve beyond loopback with no key, to anyone who can connect")
    add(
        "--max-pending",
        type=_whole(0),
        default=_limits.MAX_PENDING,
        metavar="N",
        help="requests that may wait for a model; more get 429 (default: %(default)s)",
    )
    add(
        "--request-memory",
        type=_whole(1),
        default=_limits.REQUEST_MEMORY,
        metavar="MIB",
        help="for all requests' bodies, decoded media and unread answers (default: %(default)s)",
    )
    add(
        "--stuck-after",
        type=_whole(0),
        default=_limits.STUCK_SECONDS,
        metavar="SECONDS",
        help="when a stage's call has taken longer, /health fails and a moved lane is started again; "
        "0 is never (default: %(default)s)",
    )
    add(
        "--alias",
        action="append",
        default=[],
        metavar="NAME=MODEL",
        help="another name for a model, like tts-1=speak",
    )
    add(
        "--allow-origin",
        action="append",
        default=[],
        metavar="ORIGIN",
        help="let pages from there use the server, like http://localhost:5173",
    )
    add("--log-level", type=str.lower, choices=LEVELS, default="info", help="default: %(default)s")
    add("--log-format", choices=FORMATS, default="text", help="default: %(default)s")
    add("--otlp", metavar="URL", help="send OpenTelemetry spans there, like http://localhost:4318")
    return parser


def _whole(least: int, most: float = math.inf) -> Callable[[str], int]:
    def parse(text: str) -> int:
        with contextlib.suppress(ValueError):
            if least <= (value := int(text)) <= most:
                return value
        bounds = f"{least} or more" if most == math.inf else f"from {least} to {most}"
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, {bounds}")

    return parse


def _start(options: argparse.Namespace, extensions: Extensions) -> None:
    key = options.api_key
    if key is not None and not (key and all("!" <= character <= "~" for character in key)):
        raise _CannotStart("the API key must be visible ASCII characters, and not empty")
    if key is not None and options.no_key:
        raise _CannotStart("--no-key is given, and so is a key, by --api-key or MSR_API_KEY; choose one")
    added = {name: value for name, value in vars(options).items() if name in extensions.defaults}
    launcher = extensions.launcher(added)
    overrides = msr.parse_overrides(options.set)
    names = list(check_topologies(options.topologies, overrides))
    try:
        check_aliases(aliases := _aliases(options.alias), names)
        origins = sorted(read_origins(options.allow_origin, keyless=key is None))
        if options.otlp is not None:
            check_otlp(options.otlp)
    except ValueError as error:
        raise _CannotStart(error) from error
    # Before the weights load, so that a port in use is reported at once.
    with _listen(options.host, options.port) as listener:
        host, port = listener.getsockname()[:2]
        if key is None and not (options.no_key or ipaddress.ip_address(host).is_loopback):
            raise _CannotStart(
                f"anyone who reaches {host} could use the server; "
                "set a key with MSR_API_KEY or --api-key, or allow that with --no-key"
            )

        def announce() -> None:
            address = f"[{host}]" if ":" in host else host
            text = f"Serving {', '.join(names)} at http://{address}:{port}"
            if options.log_format == "json":
                logging.getLogger("msr_server").info(text)
            else:
                print(text, file=sys.stderr, flush=True)

        launch = Launch(
            topologies=options.topologies,
            overrides=overrides,
            host=host,
            port=port,
            api_key=key,
            app_arguments={
                "max_pending": options.max_pending,
                "request_memory": options.request_memory,
                "stuck_after": options.stuck_after,
                "aliases": aliases,
                "allow_origins": origins,
                "otlp": options.otlp,
                "options": added,
            },
            log_level=options.log_level,
            log_format=options.log_format,
            on_ready=announce,
        )
        if launcher is None:
            _serve_here(launch, listener, extensions)
            return
    launcher(launch)


def _aliases(pairs: list[str]) -> dict[str, str]:
    aliases: dict[str, str] = {}
    for pair in pairs:
        alias, _, name = pair.partition("=")
        if not (alias and name):
            raise ValueError(f"--alias takes NAME=MODEL, like tts-1=speak, and not {pair!r}")
        if aliases.setdefault(alias, name) != name:
            raise ValueError(f"the alias '{alias}' is given to both {aliases[alias]} and {name}")
    return aliases


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        raise _CannotStart(f"cannot listen on {host}, port {port}: {error}") from error
    # Connections inherit this. Without it, a token could wait for the one before to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _serve_here(launch: Launch, listener: socket.socket, extensions: Extensions) -> None:
    from msr_server._app import build_app
    from msr_server._command.listener import Listener
    from msr_server._command.reloading import Reloader

    with Reloader(launch) as reloader:
        app = build_app(
            reloader.first_load(),
            api_key=launch.api_key,
            loopback=ipaddress.ip_address(launch.host).is_loopback,
            replica=None,
            extensions=extensions,
            **launch.app_arguments,
        )
        reloader.serve(app.state.models, app.state.metrics)
        launch.on_ready()
        Listener(app).run([listener])
