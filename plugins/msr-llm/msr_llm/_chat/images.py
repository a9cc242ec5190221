"""A prompt's images, as a vision encoder gives them, and their places among its tokens."""

import itertools
from collections.abc import Sequence

from torch import Tensor


def image_texts(image_text: str, marked: int) -> list[str]:
    """What stands for each image in the prompt. The messages have places for the first `marked`."""
    texts = image_text.split("\f") if image_text else []
    if len(texts) < marked:
        raise ValueError(f"the messages have places for {marked} images, but the request has {len(texts)}")
    return texts


def place(
    image_embeds: Tensor, counts: Sequence[int], prompt: list[int], token: int, embeds: Tensor
) -> list[list[int]]:
    """Writes the images into the prompt's `embeds`, and gives the places of each.

    `counts` says how often each image has the image `token`.
    """
    places = [index for index, found in enumerate(prompt) if found == token]
    if len(places) != sum(counts):
        raise ValueError("the model's chat template leaves out an image")
    if image_embeds.shape != (len(places), embeds.shape[1]):
        raise ValueError(
            f"image_embeds has the shape {tuple(image_embeds.shape)}, but image_text has {len(places)} image "
            f"tokens and the model's width is {embeds.shape[1]}"
        )
    if not image_embeds.float().isfinite().all():
        raise ValueError("image_embeds holds values that are not finite")
    embeds[places] = image_embeds.to(embeds.device, embeds.dtype)
    ends = itertools.accumulate(counts)
    return [places[end - count : end] for count, end in zip(counts, ends, strict=True)]
