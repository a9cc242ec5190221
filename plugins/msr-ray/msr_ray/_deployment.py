"""The Serve deployment: the server's application, with engines of its own in each replica."""

import os
from typing import Any

import pydantic
from ray import serve

import msr_server
from msr_ray._local import check_key
from msr_ray._loopback import confine_replica


class Arguments(pydantic.BaseModel, extra="forbid"):
    topologies: list[str] = pydantic.Field(min_length=1)
    overrides: dict[str, Any] = {}
    no_key: bool = False
    max_pending: int | None = pydantic.Field(None, ge=0)
    request_memory: int | None = pydantic.Field(None, ge=1)
    stuck_after: float | None = pydantic.Field(None, ge=0)
    aliases: dict[str, str] = {}
    allow_origins: list[str] = []
    otlp: str | None = None
    #: With neither, the log is as Ray has set it up.
    log_level: str | None = None
    log_format: str | None = None
    options: dict[str, Any] = {}


class _Replica:
    def __init__(self, arguments: dict[str, Any], local_ray: bool, loopback: bool) -> None:
        self._engines = {}
        if local_ray:
            confine_replica()
        self._options = {**arguments, "loopback": loopback}
        level, form = self._options.pop("log_level", None), self._options.pop("log_format", None)
        if level or form:
            msr_server.start_logging(level or "info", form or "text")
        # From the environment, since Ray logs and stores a deployment's arguments.
        self._key = os.environ.get("MSR_API_KEY")
        check_key(self._key, self._options.pop("no_key") or loopback)
        topologies, overrides = self._options.pop("topologies"), self._options.pop("overrides")
        queue = {"max_pending": arguments["max_pending"]} if "max_pending" in arguments else {}
        self._engines = msr_server.load_engines(topologies, overrides, **queue)

    def __serve_build_asgi_app__(self) -> Any:
        self._app = msr_server.create_app(
            self._engines,
            api_key=self._key,
            replica=serve.get_replica_context().replica_id.unique_id,
            **self._options,
        )
        return self._app

    async def drain(self) -> None:
        await self._app.state.shutdown.drain()

    def check_health(self) -> None:
        limit = {"stuck_after": self._options["stuck_after"]} if "stuck_after" in self._options else {}
        if faults := msr_server.find_faults(self._engines, **limit):
            raise RuntimeError("; ".join(f"{name}: {cause}" for name, cause in faults.items()))

    def __del__(self) -> None:
        for engine in self._engines.values():
            engine.close()


def bind(
    arguments: Arguments, *, local_ray: bool = False, loopback: bool = False, **options: Any
) -> serve.Application:
    deployment = serve.deployment(
        name="msr",
        # Ray's default of 5 would starve a batch. The engine's own queue refuses long before this.
        max_ongoing_requests=10_000,
        health_check_period_s=2,
        graceful_shutdown_timeout_s=30,
        **options,
    )(serve.ingress()(_Replica))
    return deployment.bind(arguments.model_dump(exclude_none=True), local_ray, loopback)
