"""How routes and options are added: the server's own, and those of plugins, which it never names."""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import attrs

import msr_framework as msr
from msr_server._shutdown import Shutdown

if TYPE_CHECKING:
    from fastapi import APIRouter, Request

    from msr_server._requests.exchange import B, Exchange, Handler
    from msr_server._requests.models import Model, Models

_log = logging.getLogger(__name__)


class Extension:
    """An entry point of the group `msr.serve` names a subclass. Each method is optional."""

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        """Add options to `msr serve`. None may be required, since `create_app` has no command line."""

    def add_routes(self, server: Server) -> None:
        """Called once for each application, and so in each replica."""

    def launcher(self, options: Mapping[str, Any]) -> Callable[[Launch], None] | None:
        """A function that serves in place of the command's own process, if the options ask for that."""
        return None


class Server:
    """An application that is being built, as an extension sees it."""

    def __init__(
        self, router: APIRouter, models: Models, options: Mapping[str, Any], shutdown: Shutdown
    ) -> None:
        #: Its routes need the key, and pass the checks of origin and size.
        self.router = router
        #: The values of all extensions' options, by argparse's names for them.
        self.options = options
        #: Tells a socket that the server is stopping, and lets it hold the grace period.
        self.shutdown = shutdown
        self._models = models

    @property
    def engines(self) -> Mapping[str, msr.Engine]:
        """By model name. Read it for each request, since a reload replaces them."""
        return {name: model.engine for name, model in self._models.all.items()}

    def offer(self, route: str, fits: Callable[[msr.Engine], bool], needs: str) -> None:
        """List a route in `/v1/models` for the models that fit. `needs` tells a client what others lack."""
        self._models.offer(route, fits, needs)

    def post(self, route: str, body: type[B]) -> Callable[[Handler[B]], Handler[B]]:
        """A decorator for a route that was offered, and whose JSON body names the model.

        The handler gets an `Exchange` and the body. A plain one gives an `Answer`, and must not block. An
        async one gives a JSON value, and is cancelled if the client leaves.
        """
        from msr_server._requests.exchange import json_endpoint

        def add(handler: Handler[B]) -> Handler[B]:
            self.router.post(route)(json_endpoint(self._models, route, body, handler))
            return handler

        return add

    def exchange(
        self, request: Request, route: str, name: str, prefer: Callable[[msr.Engine], bool] | None = None
    ) -> Exchange:
        """For a route that reads its own request: the way to the model that `find` would name."""
        from msr_server._requests.exchange import Exchange

        return Exchange(self._models.serving(route, name, prefer), request)

    def model(self, name: str) -> Model:
        """By its name or an alias."""
        return self._models.named(name)

    def models(self, route: str) -> list[str]:
        """The names of the models that serve a route, be it the server's own or one that was offered."""
        return self._models.able(route)

    def voices(self, name: str) -> list[str]:
        """What `speech.voice` may be, for the model of this name."""
        return list(self._models.all[name].voices.choices)

    def find(self, route: str, name: str, prefer: Callable[[msr.Engine], bool] | None = None) -> str:
        """The model that a client means by this name or alias. Raises `msr.Refused` if there is none.

        `prefer` narrows the choice where one of OpenAI's names could mean several.
        """
        from msr_server._errors import ApiError

        try:
            return self._models.serving(route, name, prefer).name
        except ApiError as error:
            raise msr.Refused(str(error), code=error.code) from None


@attrs.frozen(kw_only=True)
class Launch:
    """What the command was asked to serve. The topologies have been checked, and the port was free."""

    topologies: list[str]
    overrides: dict[str, Any]
    host: str
    port: int
    api_key: str | None = attrs.field(repr=False)
    #: The keyword arguments for `create_app`, other than `api_key`, `loopback` and `replica`.
    app_arguments: dict[str, Any]
    #: The arguments for `start_logging`, in a process that serves.
    log_level: str = "info"
    log_format: str = "text"
    #: To be called once requests are answered.
    on_ready: Callable[[], None]


class Extensions:
    """Those that are installed. One that fails is reported and left out, so that it breaks no other."""

    def __init__(self) -> None:
        self._all: dict[str, Extension] = {}
        self.defaults: dict[str, Any] = {}
        for entry in sorted(importlib.metadata.entry_points(group="msr.serve"), key=lambda e: e.value):
            name = f"{entry.dist.name} ({entry.value})" if entry.dist else entry.value
            with self._trying(name, "loading"):
                kind = entry.load()
                if not (isinstance(kind, type) and issubclass(kind, Extension)):
                    raise TypeError(f"expected a subclass of msr_server.Extension, got {kind!r}")
                self._all[name] = extension = kind()
                extension.add_options(parser := argparse.ArgumentParser(name, add_help=False))
                self.defaults |= vars(parser.parse_args([]))

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        for name, extension in list(self._all.items()):
            with self._trying(name, "add_options"):
                extension.add_options(parser)

    def launcher(self, options: Mapping[str, Any]) -> Callable[[Launch], None] | None:
        found = {}
        for name, extension in list(self._all.items()):
            with self._trying(name, "launcher"):
                if launcher := extension.launcher(options):
                    found[name] = launcher
        if len(found) > 1:
            raise msr.LoadError(f"the options ask both {' and '.join(found)} to run the server")
        return next(iter(found.values()), None)

    def routers(
        self, own: Iterable[Extension], models: Models, options: Mapping[str, Any], shutdown: Shutdown
    ) -> tuple[APIRouter, list[APIRouter]]:
        """One for the server's own extensions, and one for each plugin's."""
        from fastapi import APIRouter
        from starlette.routing import Mount, Route, WebSocketRoute

        if unknown := [name for name in options if name not in self.defaults]:
            known = ", ".join(self.defaults) or "none"
            raise ValueError(f"no installed plugin has the option {unknown[0]!r}; they have {known}")
        options, first, routers = {**self.defaults, **options}, APIRouter(), []
        for extension in own:
            extension.add_routes(Server(first, models, options, shutdown))
        for name, extension in list(self._all.items()):
            with self._trying(name, "add_routes"):
                router = APIRouter()
                extension.add_routes(Server(router, models, options, shutdown))
                if any(type(route) in (Mount, Route, WebSocketRoute) for route in router.routes):
                    raise TypeError("a mount or a plain Starlette route would not check the key")
                routers.append(router)
        return first, routers

    @contextlib.contextmanager
    def _trying(self, name: str, doing: str) -> Iterator[None]:
        try:
            yield
        except msr.LoadError:
            # The user's mistake, and not the plugin's.
            raise
        except (Exception, SystemExit) as error:
            _log.warning("the server leaves out the plugin %s: %s failed: %r", name, doing, error)
            self._all.pop(name, None)
