"""The config of `llm.vision`."""

from typing import Literal

import attrs
from attrs.validators import ge, le, optional


@attrs.frozen(kw_only=True)
class VisionConfig:
    tiles_per_side: int | None = attrs.field(
        default=None,
        # Vocabularies name rows and columns up to the sixth.
        validator=optional([ge(1), le(6)]),
        metadata={"help": "For a model that cuts tiles: how many along the longer side, 1 to 6."},
    )
    max_tokens: int | None = attrs.field(
        default=None,
        validator=optional([ge(1), le(16384)]),
        metadata={"help": "For a model that scales an image: the most tokens that one becomes."},
    )
    precision: Literal["auto", "bf16", "fp32"] = attrs.field(
        default="auto", metadata={"help": "The weights' format; auto is int8 on a CPU and bf16 on a GPU."}
    )
    cache_mib: int = attrs.field(
        default=512, validator=ge(0), metadata={"help": "The memory for the embeddings of recent images."}
    )
