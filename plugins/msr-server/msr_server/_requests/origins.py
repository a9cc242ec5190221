"""The origins whose pages may use the server."""

import re
from collections.abc import Iterable

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:\d{1,5})?/?")
_USUAL_PORTS = {"http": ":80", "https": ":443"}
ANY = "*"


def read_origins(given: Iterable[str], *, keyless: bool) -> frozenset[str]:
    """Each as a browser writes it in `Origin`. Raises ValueError for one that no browser would send."""
    origins = frozenset(map(_origin, [given] if isinstance(given, str) else given))
    if keyless and ANY in origins:
        raise ValueError(
            f"the origin {ANY} needs an API key, or any site that you visit could use the server"
        )
    return origins


def _origin(text: str) -> str:
    if text == ANY:
        return text
    if not (found := _ORIGIN.fullmatch(text.lower())):
        raise ValueError(f"{text!r} is not an origin; write one like http://localhost:5173, with no path")
    scheme, host, port = found.groups("")
    return f"{scheme}://{host}{'' if port == _USUAL_PORTS.get(scheme) else port}"
