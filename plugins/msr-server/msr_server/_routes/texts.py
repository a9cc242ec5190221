"""/v1/embeddings and /v1/rerank. Each text is a request of its own, so the stage batches across clients."""

import base64
import math
import uuid
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field

import msr_framework as msr
import msr_server
from msr_server import _limits
from msr_server.routing import ApiError, Exchange, Items, Model, ModelBody, check_characters

_EMBEDDINGS, _RERANK = "/v1/embeddings", "/v1/rerank"
#: The kinds in which a stage may give numbers.
_NUMBERS = ("embeds", "hidden", "data")


def _as_texts(given: Any) -> Any:
    if isinstance(given, list) and given and isinstance(given[0], int | list):
        raise ValueError(
            "send texts, since token ids belong to another model's vocabulary; "
            "in LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"
        )
    return [given] if isinstance(given, str) else given


def _as_text(document: Any) -> Any:
    return document["text"] if isinstance(document, dict) and document.keys() == {"text"} else document


class _TextsBody(ModelBody):
    hints = ("user",)

    # Not OpenAI's.
    truncate: bool = False


class _EmbeddingsBody(_TextsBody):
    input: Annotated[Items[str], Field(min_length=1, max_length=_limits.TEXTS), BeforeValidator(_as_texts)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)


class _RerankBody(_TextsBody):
    query: str
    documents: Items[Annotated[str, BeforeValidator(_as_text)]] = Field(max_length=_limits.TEXTS)
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = True


class Embeddings(msr_server.Extension):
    def add_routes(self, server: msr_server.Server) -> None:
        server.offer(
            _EMBEDDINGS,
            lambda engine: _fits(engine, ["text"], "embedding"),
            "the field text and the terminal embedding",
        )
        server.post(_EMBEDDINGS, _EmbeddingsBody)(_embed)


class Reranking(msr_server.Extension):
    def add_routes(self, server: msr_server.Server) -> None:
        server.offer(
            _RERANK,
            lambda engine: _fits(engine, ["query", "text"], "score"),
            "the fields query and text, and the terminal score",
        )
        server.post(_RERANK, _RerankBody)(_rerank)


def _fits(engine: msr.Engine, fields: Sequence[str], terminal: str) -> bool:
    return engine.terminals.get(terminal) in _NUMBERS and all(engine.fields.get(f) == "text" for f in fields)


async def _embed(exchange: Exchange, body: _EmbeddingsBody) -> dict[str, Any]:
    model = exchange.model
    options = _options(model, body)
    if body.dimensions and "options" in model.fields:
        options["dimensions"] = body.dimensions
    vectors, tokens = await _numbers(exchange, {"options": options or None}, body.input, "input", "embedding")
    if wrong := [len(vector) for vector in vectors if body.dimensions not in (None, len(vector))]:
        text = f"the model '{model.name}' gives {wrong[0]} dimensions, and not {body.dimensions}"
        raise ApiError(text, param="dimensions", code="invalid_value")
    shown: Sequence[Any] = vectors
    if body.encoding_format == "base64":
        shown = [base64.b64encode(vector.astype("<f4").tobytes()).decode() for vector in vectors]
    return {
        "object": "list",
        "data": [{"object": "embedding", "index": index, "embedding": it} for index, it in enumerate(shown)],
        "model": model.name,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


async def _rerank(exchange: Exchange, body: _RerankBody) -> dict[str, Any]:
    check_characters(body.query, "query")
    fields = {"query": body.query, "options": _options(exchange.model, body) or None}
    scores, tokens = await _numbers(exchange, fields, body.documents, "documents", "score")
    if any(len(score) != 1 for score in scores):
        raise _misshapen(exchange.model, "score", "one number")
    results = [
        {"index": index, "relevance_score": score.item()}
        | ({"document": {"text": body.documents[index]}} if body.return_documents else {})
        for index, score in sorted(enumerate(scores), key=lambda pair: -pair[1].item())[: body.top_n]
    ]
    return {
        "id": f"rerank-{uuid.uuid4().hex}",
        "model": exchange.model.name,
        "results": results,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def _options(model: Model, body: _TextsBody) -> dict[str, Any]:
    if not body.truncate:
        return {}
    model.need_field("options", "truncate")
    return {"truncate": True}


async def _numbers(
    exchange: Exchange, fields: dict[str, Any], texts: list[str], param: str, terminal: str
) -> tuple[list[np.ndarray[Any, Any]], int]:
    """A vector for each text, and the tokens of all."""
    # Texts of one length share a batch, and one that is too long is refused before the work on the others.
    order = sorted(range(len(texts)), key=lambda index: -len(texts[index]))
    requests = {f"{param}[{index}]": fields | {"text": texts[index]} for index in order}
    for index in order[:1]:
        check_characters(texts[index], f"{param}[{index}]")
    replies = await exchange.generate_all(requests, [terminal])
    in_order = [replies[f"{param}[{index}]"] for index in range(len(texts))]
    counts = (reply.response.usage_of(terminal) for reply in in_order)
    vectors = [_vector(exchange.model, terminal, reply[terminal]) for reply in in_order]
    return vectors, sum(usage.prompt_tokens for usage in counts if usage is not None)


def _vector(model: Model, terminal: str, value: Any) -> np.ndarray[Any, Any]:
    is_tensor = value is not None and model.engine.terminals[terminal] != "data"
    try:
        array = np.atleast_1d(value.float().numpy(force=True) if is_tensor else np.array(value, np.float64))
    except (TypeError, ValueError, OverflowError):
        raise _misshapen(model, terminal, "numbers") from None
    if not array.size or math.prod(array.shape[:-1]) != 1 or not np.isfinite(array).all():
        raise _misshapen(model, terminal, "one row of finite numbers")
    return array.ravel()


def _misshapen(model: Model, terminal: str, wanted: str) -> ApiError:
    text = f"the terminal '{terminal}' of the model '{model.name}' did not give {wanted} for a text"
    return ApiError(text, status=500, code="request_failed")
