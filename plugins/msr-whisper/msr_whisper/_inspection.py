"""Extra passes of the decoder over an encoded window. They use no cache and no graph, on any device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from msr_whisper._decoder import Attend
from msr_whisper._layers import causal_bias
from msr_whisper._model import Model
from msr_whisper._rows import Heard, Scores
from msr_whisper._speech import Span


def language_scores(model: Model, heard: Heard, frames: int, spans: Sequence[Span]) -> Scores:
    """`[spans, languages]`: the probabilities when the decoder hears only one span, and the padding."""
    bias = _hearing(model, heard, frames, spans)

    def own(layer: int, qkv: Tensor) -> Tensor:
        # Each span has one token, which attends only to itself.
        return qkv.chunk(3, dim=1)[2].contiguous()

    def cross(layer: int, queries: Tensor) -> Tensor:
        keys, values = heard.layers[layer]
        return _mix(_weights(queries, keys, bias), values)

    tokens = torch.full((len(spans),), model.vocabulary.start, device=model.device)
    x = model.decoder.advance(tokens, torch.zeros_like(tokens), own, cross)
    return model.decoder.language_scores(x).cpu().numpy()


def attention_to_sound(model: Model, heard: Heard, frames: int, tokens: list[int]) -> Tensor:
    """`[heads, tokens, positions]`, for the heads that follow the speech as it is written down."""
    found: list[Tensor] = []

    def cross(layer: int, queries: Tensor) -> Tensor:
        keys, values = heard.layers[layer]
        weights = _weights(queries, keys, None if heard.bias is None else heard.bias[0])
        chosen = [head for its_layer, head in model.alignment_heads if its_layer == layer]
        found.extend(weights[head, :, : frames // 2].clone() for head in chosen)
        return _mix(weights, values)

    _read(model, tokens, cross)
    return torch.stack(found)


def token_scores(model: Model, heard: Heard, frames: int, span: Span, tokens: list[int]) -> Scores:
    """The log probability of each token but the first, when the decoder hears one span and the padding."""
    bias = _hearing(model, heard, frames, [span])

    def cross(layer: int, queries: Tensor) -> Tensor:
        keys, values = heard.layers[layer]
        return _mix(_weights(queries, keys, bias), values)

    scores = model.decoder.scores(_read(model, tokens[:-1], cross))
    return scores[range(len(scores)), tokens[1:]].cpu().numpy()


def _hearing(model: Model, heard: Heard, frames: int, spans: Sequence[Span]) -> Tensor:
    """For each span, the bias that hides the rest of the sound."""
    bias = torch.zeros(len(spans), heard.layers.shape[3])
    bias[:, : frames // 2] = -torch.inf
    for row, (start, end) in zip(bias, spans, strict=True):
        row[start // 2 : end // 2] = 0
    return (bias if heard.bias is None else bias + heard.bias[0, 0]).to(model.device)


def _read(model: Model, tokens: list[int], cross: Attend) -> Tensor:
    causal = causal_bias(len(tokens), len(tokens)).to(model.device)
    heads = model.shape.decoder_attention_heads

    def own(layer: int, qkv: Tensor) -> Tensor:
        queries, keys, values = qkv.chunk(3, dim=1)
        return _mix(_weights(queries, _by_head(keys, heads), causal), _by_head(values, heads))

    ids = torch.tensor(tokens, device=model.device)
    return model.decoder.advance(ids, torch.arange(len(tokens), device=model.device), own, cross)


def _by_head(x: Tensor, heads: int) -> Tensor:
    return x.reshape(len(x), heads, -1).transpose(0, 1)


def _weights(queries: Tensor, keys: Tensor, bias: Tensor | None) -> Tensor:
    products: Tensor = (_by_head(queries, len(keys)) * keys.shape[-1] ** -0.5 @ keys.mT).float()
    return (products if bias is None else products + bias).softmax(-1)


def _mix(weights: Tensor, values: Tensor) -> Tensor:
    return (weights.to(values.dtype) @ values).transpose(0, 1).flatten(1)
