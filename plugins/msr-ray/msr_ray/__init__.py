"""Lanes as Ray actors, and the server as Ray Serve replicas. Importing this does not import Ray."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import msr_framework as msr
from msr_ray._local import serve_replicas
from msr_ray._place import OnRay

if TYPE_CHECKING:
    from ray.serve import Application

__all__ = ["app", "serve_replicas"]


@msr.hookimpl
def msr_places() -> Mapping[str, type[msr.Place]]:
    return {"ray": OnRay}


def app(args: Mapping[str, Any]) -> Application:
    """The `import_path` of a Serve config.

    Its `args` are `topologies`, `overrides`, `no_key`, `max_pending`, `request_memory`, `stuck_after`,
    `aliases`, `allow_origins` and `options`. A replica needs MSR_API_KEY, unless `no_key` is true.
    """
    from msr_ray._deployment import Arguments, bind

    return bind(Arguments.model_validate(args))
