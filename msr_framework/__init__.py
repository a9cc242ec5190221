"""A runtime for inference that takes several models per request.

These names, `hookspecs` and `testing` are the public API. Importing it imports neither torch nor a model.
"""

import logging

from ._artifact import Artifact
from ._elsewhere.far import serve_lane
from ._errors import LoadError, MediaError, Refused, RequestFailed, TopologyError
from ._execution.executor import Sinks
from ._functions.annotations import Image, Kind, Messages
from ._functions.decorator import stage
from ._kinds import Input, Port
from ._media.audio import Audio, Resampler
from ._media.image import count_pixels, load_image
from ._media.subtitles import format_subtitles
from ._media.video import Video
from ._outcomes import FinishReason, Step
from ._places import LaneStatus, Link, LinkLost, Place
from ._plugins.catalogue import find_topology
from ._plugins.code import FunctionName
from ._plugins.registry import StageRegistry
from ._reports import Diagnostics, Limits, Usage
from ._runtimes.cohorts import MultiStageRuntime
from ._runtimes.engine import Engine, EngineStatus, Request
from ._runtimes.loaded import RequestSlot
from ._runtimes.loading import reloading
from ._runtimes.results import plain_value, result_of
from ._seats.channels import AudioStreamChannel, StreamChannel, VideoStreamChannel
from ._seats.request import Reply, Response
from ._seats.seat import Seat
from ._seats.timings import StageTimings, Timings
from ._stages.callee import CalledRun, Callee
from ._stages.context import StageContext
from ._stages.runner import Runner
from ._stages.shared import SharedResources
from ._topology.config import MultiStageConfig
from ._topology.overrides import parse_overrides
from ._topology.routes import Route
from .hookspecs import IStage, hookimpl

__all__ = [
    "Artifact",
    "Audio",
    "AudioStreamChannel",
    "CalledRun",
    "Callee",
    "Diagnostics",
    "Engine",
    "EngineStatus",
    "FinishReason",
    "FunctionName",
    "IStage",
    "Image",
    "Input",
    "Kind",
    "LaneStatus",
    "Limits",
    "Link",
    "LinkLost",
    "LoadError",
    "MediaError",
    "Messages",
    "MultiStageConfig",
    "MultiStageRuntime",
    "Place",
    "Port",
    "Refused",
    "Reply",
    "Request",
    "RequestFailed",
    "RequestSlot",
    "Resampler",
    "Response",
    "Route",
    "Runner",
    "Seat",
    "SharedResources",
    "Sinks",
    "StageContext",
    "StageRegistry",
    "StageTimings",
    "Step",
    "StreamChannel",
    "Timings",
    "TopologyError",
    "Usage",
    "Video",
    "VideoStreamChannel",
    "count_pixels",
    "find_topology",
    "format_subtitles",
    "hookimpl",
    "load_image",
    "parse_overrides",
    "plain_value",
    "reloading",
    "result_of",
    "serve_lane",
    "stage",
]

# Without a handler, logging would print warnings for an application that never asked.
logging.getLogger(__name__).addHandler(logging.NullHandler())
