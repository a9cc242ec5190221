"""What `msr pull` does in place of loading a model."""

import msr_framework as msr
from msr_llm._loading.checkpoint import WEIGHT_FILES
from msr_llm._loading.load import Found, find_draft, find_model


def pull(ctx: msr.StageContext) -> None:
    """A model that would be refused is refused before its weights are downloaded."""
    models: dict[str | None, Found] = {None: find_model(ctx)}
    if ctx.config.draft is not None:
        models[ctx.config.draft] = find_draft(ctx, models[None])
    for artifact, model in models.items():
        if model.folder.is_dir():
            ctx.fetch(*WEIGHT_FILES, artifact=artifact)
