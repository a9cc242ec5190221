"""OpenAI's Realtime protocol over a `Conversation`. Only `msr serve` loads this, by its entry point."""

import argparse

import msr_server

MAX_TALKS = 128


class Realtime(msr_server.Extension):
    def add_options(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument_group("live conversation, from the plugin msr-live").add_argument(
            "--max-talks",
            type=_count,
            default=MAX_TALKS,
            metavar="N",
            help="sockets that may be open on /v1/realtime at once (default: %(default)s)",
        )

    def add_routes(self, server: msr_server.Server) -> None:
        # Not at the top, so that `msr serve --help` does not wait for the web framework.
        from msr_live._realtime.route import add_route

        add_route(server)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 0 or more")
    return int(text)
