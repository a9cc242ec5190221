"""Reading a multipart form, whose files wait on disk."""

from typing import BinaryIO

from python_multipart.exceptions import FormParserError
from starlette.datastructures import Headers
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from msr_server import _limits
from msr_server._errors import ApiError
from msr_server._requests.admission import Ticket


class _FormParser(MultiPartParser):
    """Starlette's keeps a MiB of each file, and a MiB of each other field, in memory that nobody counts."""

    def __init__(self, request: Request, ticket: Ticket, max_files: int) -> None:
        super().__init__(
            request.headers, request.stream(), max_files=max_files, max_fields=_limits.FORM_FIELDS
        )
        self.spool_max_size = _limits.FREE_BYTES
        self._ticket, self._text_bytes = ticket, 0

    def on_headers_finished(self) -> None:
        super().on_headers_finished()
        if self._current_part.file is not None and self._current_files > 1:
            self._ticket.admission.bodies.add(self._ticket, self.spool_max_size)

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        if self._current_part.file is None:
            self._text_bytes += end - start
            if self._text_bytes > _limits.CHARACTERS:
                raise MultiPartException(f"its fields hold more than {_limits.CHARACTERS:,} bytes")
            self._ticket.admission.bodies.add(self._ticket, end - start)
        super().on_part_data(data, start, end)


def is_form(headers: Headers) -> bool:
    return headers.get("content-type", "").lower().startswith("multipart/form-data")


async def read_form(request: Request, max_files: int = 1) -> list[tuple[str, str | BinaryIO]]:
    """Its parts, in order, each with its name. The files are closed when the request has no use for them."""
    ticket = Ticket.of(request.scope)
    ticket.on_disk = True
    try:
        form = await _FormParser(request, ticket, max_files).parse()
    except (MultiPartException, FormParserError) as error:
        raise ApiError(f"the multipart/form-data body cannot be read: {str(error)[:200]}") from error
    parts: list[tuple[str, str | BinaryIO]] = []
    for name, value in form.multi_items():
        if isinstance(value, str):
            parts.append((name, value))
            continue
        ticket.input.callback(value.file.close)
        # A browser sends one with neither for a file that was not chosen.
        parts.append((name, value.file if value.filename or value.size else ""))
    return parts
