"""The one way from a route to a model."""

import asyncio
import functools
import inspect
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, BinaryIO, TypeVar

from starlette.requests import Request
from starlette.responses import Response

import msr_framework as msr
from msr_server._errors import ApiError
from msr_server._requests import media
from msr_server._requests.admission import Ticket
from msr_server._requests.answer import Answer
from msr_server._requests.body import ModelBody
from msr_server._requests.models import Model, Models
from msr_server._requests.parsing import off_the_loop, read_body
from msr_server._requests.run import Run

B = TypeVar("B", bound=ModelBody)
Handler = Callable[["Exchange", B], Response | Awaitable[Any]]

_RETRY_SECONDS = 0.05


class Exchange:
    """A client's request to a model. What it runs is within the limits, and in the metrics and the log.

    Await its methods inside an `Answer`, which cancels them when the client leaves.
    """

    def __init__(self, model: Model, request: Request) -> None:
        self.model, self._ticket = model, Ticket.of(request.scope)

    def run(
        self,
        fields: Mapping[str, Any],
        terminals: Iterable[str] = (),
        *,
        outputs: Iterable[str] = (),
        prompt_param: str | None = None,
    ) -> Run:
        """Iterating over it gives the chunks of `terminals`. Those of `outputs` are kept for the end.

        `prompt_param` is the parameter that a client must shorten if the prompt does not fit.
        """
        return Run(self.model, self._ticket, fields, terminals, outputs, prompt_param)

    async def generate(self, fields: Mapping[str, Any], outputs: Iterable[str]) -> msr.Reply:
        async with self.run(fields, outputs=outputs) as run:
            return await run.reply()

    async def generate_all(
        self, requests: Mapping[str, Mapping[str, Any]], outputs: Sequence[str]
    ) -> dict[str, msr.Reply]:
        """`requests` has the fields of each, under the parameter that is to blame if it is refused.

        They start in order, as many at once as keep the model busy. Only the first can find the queue full.
        """
        replies: dict[str, msr.Reply] = {}
        waiting, running = deque(requests), deque[tuple[str, Run]]()
        try:
            while waiting or running:
                if waiting and (not running or self.model.has_room_beside(len(running))):
                    run = self.run(requests[param := waiting[0]], outputs=outputs, prompt_param=param)
                    try:
                        await run.start()
                        running.append((waiting.popleft(), run))
                        continue
                    except ApiError as error:
                        if error.status != 429 or not (running or replies):
                            raise
                if running:
                    param, run = running[0]
                    replies[param] = await run.reply()
                    running.popleft()
                else:
                    await asyncio.sleep(_RETRY_SECONDS)
        except ApiError as error:
            if error.status != 400 or len(requests) == 1:
                raise
            raise ApiError(f"'{param}': {error}", param=param, code=error.code) from None
        finally:
            for _, run in running:
                run.cancel()
        return replies

    def reserve(self, media_fields: Collection[str] = ()) -> None:
        """Takes a place in the queue, or raises a 429. Call it before the media of these fields are read."""
        self.model.reserve(self._ticket, media_fields)

    async def read_audio(self, source: BinaryIO | str, param: str) -> msr.Audio:
        """From a file, a data URL or bare base64."""
        return await media.read_audio(self._ticket, source, param)

    async def read_images(self, sources: Sequence[tuple[BinaryIO | str, str]]) -> list[Any]:
        """From files or data URLs, each with its parameter."""
        return await media.read_images(self._ticket, sources)

    def release(self, audio: msr.Audio) -> None:
        """Gives a recording's room back before the request ends."""
        self._ticket.admission.media.add(self._ticket, -audio.samples.nbytes)


def json_endpoint(
    models: Models, route: str, kind: type[B], handler: Handler[B]
) -> Callable[[Request], Awaitable[Response]]:
    is_async = inspect.iscoroutinefunction(handler)

    async def endpoint(request: Request) -> Response:
        data = await read_body(request)

        def begin() -> Response:
            body = kind.from_json(data)
            work: Any = functools.partial(handler, Exchange(models.serving(route, body.model), request), body)
            return Answer.json(work) if is_async else work()

        return await off_the_loop(len(data), begin)

    return endpoint
