"""Extra passes of the decoder over an encoded window. They use no cache and no graph, on any device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from msr_vad.transcriber import Span
from msr_whisper._decoder import Attend
from msr_whisper._heard import Heard, attention_weights, by_head, mix
from msr_whisper._layers import causal_bias
from msr_whisper._model import Model
from msr_whisper._rows import Scores


def language_scores(model: Model, heard: Heard, frames: int, spans: Sequence[Span]) -> Scores:
    """`[spans, languages]`: the probabilities when the decoder hears only one span, and the padding."""
    bias = _hearing(model, heard, frames, spans)

    def own(layer: int, qkv: Tensor) -> Tensor:
        # Each span has one token, which attends only to itself.
        return qkv.chunk(3, dim=1)[2].contiguous()

    def cross(layer: int, queries: Tensor) -> Tensor:
        return heard.attend(layer, queries, bias)

    tokens = torch.full((len(spans),), model.vocabulary.start, device=model.device)
    x = model.decoder.advance(tokens, torch.zeros_like(tokens), own, cross)
    return model.decoder.language_scores(x).cpu().numpy()


def attention_to_sound(model: Model, heard: Heard, frames: int, tokens: list[int]) -> Tensor:
    """`[heads, tokens, positions]`, for the heads that follow the speech as it is written down."""
    found: list[Tensor] = []

    def cross(layer: int, queries: Tensor) -> Tensor:
        chosen = [head for its_layer, head in model.alignment_heads if its_layer == layer]
        if not chosen:
            return heard.attend(layer, queries, heard.bias)
        keys, values = heard.pair(layer)
        weights = attention_weights(queries, keys, heard.bias)
        found.extend(weights[head, :, : frames // 2].clone() for head in chosen)
        return mix(weights, values)

    _read(model, tokens, cross)
    return torch.stack(found)


def token_scores(model: Model, heard: Heard, frames: int, span: Span, tokens: list[int]) -> Scores:
    """The log probability of each token but the first, when the decoder hears one span and the padding."""
    bias = _hearing(model, heard, frames, [span])[0]

    def cross(layer: int, queries: Tensor) -> Tensor:
        return heard.attend(layer, queries, bias)

    scores = model.decoder.scores(_read(model, tokens[:-1], cross))
    return scores[range(len(scores)), tokens[1:]].cpu().numpy()


def _hearing(model: Model, heard: Heard, frames: int, spans: Sequence[Span]) -> Tensor:
    """For each span, the bias that hides the rest of the sound."""
    bias = torch.zeros(len(spans), heard.positions)
    bias[:, : frames // 2] = -torch.inf
    for row, (start, end) in zip(bias, spans, strict=True):
        row[start // 2 : end // 2] = 0
    return (bias if heard.bias is None else bias + heard.bias).to(model.device)


def _read(model: Model, tokens: list[int], cross: Attend) -> Tensor:
    causal = causal_bias(len(tokens), len(tokens)).to(model.device)
    heads = model.shape.decoder_attention_heads

    def own(layer: int, qkv: Tensor) -> Tensor:
        queries, keys, values = qkv.chunk(3, dim=1)
        return mix(attention_weights(queries, by_head(keys, heads), causal), by_head(values, heads))

    ids = torch.tensor(tokens, device=model.device)
    return model.decoder.advance(ids, torch.arange(len(tokens), device=model.device), own, cross)
