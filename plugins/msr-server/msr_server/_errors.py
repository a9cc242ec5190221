"""Errors in OpenAI's shape."""

import logging
import reprlib
from collections.abc import Mapping
from typing import Any, Self

from starlette.responses import JSONResponse

import msr_framework as msr

_log = logging.getLogger(__name__)


class ApiError(Exception):
    def __init__(
        self,
        message: str,
        *,
        status: int = 400,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self.headers = status, param, code, headers

    def body(self) -> dict[str, Any]:
        kind = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        return {
            "error": {
                "message": str(self),
                "type": "server_error" if self.status >= 500 else kind,
                "param": self.param,
                "code": self.code,
            }
        }

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, self.headers)

    def bare(self) -> Self:
        """Without its frames, which would keep a request's input until the next garbage collection."""
        self.__cause__ = self.__context__ = None
        return self.with_traceback(None)


def as_api_error(error: Exception) -> ApiError:
    """What a client is told of an exception from a route."""
    match error:
        case ApiError():
            return error.bare()
        case msr.Refused():
            status = 429 if error.retryable else 404 if error.code == "model_not_found" else 400
            headers = {"Retry-After": "1"} if error.retryable else None
            return ApiError(str(error), status=status, code=error.code, headers=headers)
        case msr.RequestFailed(refused=True):
            return ApiError(str(error), code=error.code)
        case msr.RequestFailed():
            return ApiError(str(error), status=500, code="request_failed")
    _log.error("a route failed", exc_info=error)
    return our_fault()


def no_room(message: str) -> ApiError:
    return ApiError(message, status=429, code="rate_limit_exceeded", headers={"Retry-After": "1"})


def shutting_down() -> ApiError:
    return ApiError("the server is shutting down", status=503, code="server_shutting_down")


def our_fault() -> ApiError:
    """An exception's own text may hold anything, another request's data too."""
    return ApiError("the server failed; its log has the cause", status=500)


def quoted(text: object) -> str:
    """A client's text inside a message, which must not echo megabytes."""
    shown = repr(text[:80]) if isinstance(text, str) else reprlib.repr(text)
    return shown if len(shown) <= 80 else f"{shown[:77]}..."
