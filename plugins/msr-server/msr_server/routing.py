"""What a route is made of. The server's own routes use nothing else. Importing this imports Starlette."""

from msr_server._errors import ApiError, quoted
from msr_server._requests.answer import EVENTS, JSON, Answer, Pieces, event
from msr_server._requests.body import Body, Items, ModelBody, by_type, check_characters, param_path
from msr_server._requests.exchange import Exchange
from msr_server._requests.forms import is_form, read_form
from msr_server._requests.models import Model, usual_names
from msr_server._requests.outputs import dumps
from msr_server._requests.parsing import read_body
from msr_server._requests.run import Run

__all__ = [
    "EVENTS",
    "JSON",
    "Answer",
    "ApiError",
    "Body",
    "Exchange",
    "Items",
    "Model",
    "ModelBody",
    "Pieces",
    "Run",
    "by_type",
    "check_characters",
    "dumps",
    "event",
    "is_form",
    "param_path",
    "quoted",
    "read_body",
    "read_form",
    "usual_names",
]
