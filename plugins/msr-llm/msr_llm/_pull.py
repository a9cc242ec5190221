"""What `msr pull` does in place of loading a model."""

import msr_framework as msr
from msr_llm._checkpoint import WEIGHT_FILES
from msr_llm._load import find_model


def pull(ctx: msr.StageContext) -> None:
    """A model that would be refused is refused before its weights are downloaded."""
    for artifact in (None,) if ctx.config.draft is None else (None, ctx.config.draft):
        if find_model(ctx, artifact).folder.is_dir():
            ctx.fetch(*WEIGHT_FILES, artifact=artifact)
