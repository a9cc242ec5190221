"""A prompt's images, as a vision encoder gives them, and their places among its tokens."""

import itertools
from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from msr_llm._engine.generation import Prompt
from msr_llm._model.family import Family
from msr_llm._model.vision import BETWEEN_IMAGES, BETWEEN_ROWS, Grid


def image_texts(image_text: str, marked: int) -> list[str]:
    """What stands for each image in the prompt. The messages have places for the first `marked`."""
    texts = [text.replace(BETWEEN_ROWS, "") for text in _each(image_text)]
    if len(texts) < marked:
        raise ValueError(f"the messages have places for {marked} images, but the request has {len(texts)}")
    return texts


def with_images(
    prompt: Prompt, embeds: Tensor, family: Family, spelling: str, image_text: str, image_embeds: Tensor
) -> Prompt:
    """`embeds` are the prompt's own, which it may change. `spelling` is that of the family's image token."""
    texts, levels = _each(image_text), family.image_levels
    counts = [text.count(spelling) for text in texts]
    places = [index for index, token in enumerate(prompt.tokens) if token == family.image_token]
    if len(places) != sum(counts):
        raise ValueError("the model's chat template leaves out an image")
    if levels > 1:
        embeds = torch.cat([embeds[:, None], embeds.new_zeros(len(embeds), levels - 1, embeds.shape[1])], 1)
    if image_embeds.shape != (len(places), *embeds.shape[1:]):
        raise ValueError(
            f"image_embeds has the shape {tuple(image_embeds.shape)}, but image_text has {len(places)} image "
            f"tokens and the model's width is {embeds.shape[-1]}" + f", in {levels} levels" * (levels > 1)
        )
    if not image_embeds.float().isfinite().all():
        raise ValueError("image_embeds holds values that are not finite")
    embeds[places] = image_embeds.to(embeds.device, embeds.dtype)
    ends = itertools.accumulate(counts)
    media = [places[end - count : end] for count, end in zip(counts, ends, strict=True)]
    grids = [
        grid
        for own, text in zip(media, texts, strict=True)
        for grid in _grids(own, text.count(BETWEEN_ROWS) + 1)
    ]
    together = [range(it.start, it.start + it.rows * it.columns) for it in grids if family.image_run]
    positions = family.positions(len(embeds), grids)
    return attrs.evolve(prompt, embeds=embeds, media=media, positions=positions, together=together)


def _each(image_text: str) -> list[str]:
    return image_text.split(BETWEEN_IMAGES) if image_text else []


def _grids(places: Sequence[int], rows: int) -> list[Grid]:
    """One for each unbroken run of an image's tokens."""
    groups = itertools.groupby(enumerate(places), lambda it: it[1] - it[0])
    runs = [[place for _, place in group] for _, group in groups]
    if rows > 1 and (len(runs) != 1 or len(places) % rows):
        raise ValueError("an image's rows in image_text must be equally long, and hold only image tokens")
    return [Grid(run[0], rows, len(run) // rows) for run in runs]
