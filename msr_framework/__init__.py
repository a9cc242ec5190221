"""A runtime for inference that takes several models per request.

These names, `hookspecs` and `testing` are the public API. Importing it imports neither torch nor a model.
"""

import logging

from ._doors.engine import Engine, EngineStatus, Reply, Request
from ._doors.runtime import MultiStageRuntime, RequestSlot
from ._errors import LoadError, MediaError, Refused, RequestFailed, TopologyError
from ._execution.channels import AudioStreamChannel, StreamChannel, VideoStreamChannel
from ._execution.context import StageContext
from ._execution.response import Response, Timings
from ._execution.seat import Seat
from ._execution.shared import SharedResources
from ._execution.sinks import Sinks
from ._media.audio import Audio
from ._media.image import load_image
from ._media.video import Video
from ._plugins.catalogue import find_topology
from ._plugins.registry import StageRegistry
from ._runner import FinishReason, Input, Port, Runner, Step
from ._topology.config import MultiStageConfig
from ._topology.overrides import parse_overrides
from ._topology.routes import Route
from .hookspecs import IStage, hookimpl

__all__ = [
    "Audio",
    "AudioStreamChannel",
    "Engine",
    "EngineStatus",
    "FinishReason",
    "IStage",
    "Input",
    "LoadError",
    "MediaError",
    "MultiStageConfig",
    "MultiStageRuntime",
    "Port",
    "Refused",
    "Reply",
    "Request",
    "RequestFailed",
    "RequestSlot",
    "Response",
    "Route",
    "Runner",
    "Seat",
    "SharedResources",
    "Sinks",
    "StageContext",
    "StageRegistry",
    "Step",
    "StreamChannel",
    "Timings",
    "TopologyError",
    "Video",
    "VideoStreamChannel",
    "find_topology",
    "hookimpl",
    "load_image",
    "parse_overrides",
]

# Without a handler, logging would print warnings for an application that never asked.
logging.getLogger(__name__).addHandler(logging.NullHandler())
