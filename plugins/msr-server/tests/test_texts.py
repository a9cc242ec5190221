"""/v1/embeddings and /v1/rerank."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import msr_framework as msr

DOCUMENTS = ["a cat", {"text": "a dog barks"}, "rates"]


@pytest.fixture(scope="module")
def server(serving, engines):
    with serving(engines("vectors", "plain")) as handle:
        # The client's types do not allow for the base64 that it asks for.
        handle.client._strict_response_validation = False
        yield handle


def embed(server, texts, **options):
    answer = server.client.embeddings.create(model="text-embedding-3-small", input=texts, **options)
    assert [item.index for item in answer.data] == list(range(len(answer.data)))
    return [item.embedding for item in answer.data]


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])
def test_vectors_come_in_the_order_of_their_texts(server, options):
    assert embed(server, "hello", **options) == [[5, 2, 1]]
    assert embed(server, ["a", "three", "to"], dimensions=2, **options) == [[1, 1], [5, 2], [2, 1]]


def test_a_long_list_is_batched_and_fits_a_short_queue_that_others_use_too(start):
    server = start("vectors", max_pending=4)
    texts = [f"slow{'x' * (count % 50)}" for count in range(100)]

    def ask(_):
        while (answer := server.fetch("/v1/embeddings", {"model": "vectors", "input": texts})).status == 429:
            pass
        return [item["embedding"] for item in json.loads(answer.body)["data"]]

    with ThreadPoolExecutor() as pool:
        for vectors in pool.map(ask, range(3)):
            assert [vector[0] for vector in vectors] == list(map(len, texts))
            assert max(vector[2] for vector in vectors) > 1
    # So none was given up part of the way.
    assert server.metric("msr_requests_total", outcome="completed") == 300


def test_a_client_that_leaves_ends_the_work_on_its_list(start, eventually):
    server = start("vectors")
    with server.connect() as connection:
        connection.request(
            "POST", "/v1/embeddings", json.dumps({"model": "vectors", "input": ["slow"] * 2048})
        )
        eventually(lambda: not server.idle())
    eventually(lambda: server.idle() and server.metric("msr_held_bytes") == 0)
    assert server.metric("msr_requests_total", outcome="cancelled") > 0
    assert server.metric("msr_requests_total") < 2048


def test_a_text_that_is_too_long_is_named_and_is_cut_only_if_the_request_asks(server):
    texts = ["short", "x" * 1001]
    with pytest.raises(openai.BadRequestError) as caught:
        embed(server, texts)
    assert (caught.value.param, caught.value.code) == ("input[1]", "context_length_exceeded")
    assert embed(server, texts, extra_body={"truncate": True})[1][0] == 1000


@pytest.mark.parametrize(
    ("texts", "options", "cause"),
    [
        ([1, 2], {}, "check_embedding_ctx_length=False"),
        ([[1, 2]], {}, "check_embedding_ctx_length=False"),
        ([], {}, "at least 1 item"),
        (["a"] * 2049, {}, "the limit is 2,048"),
        ("a", {"dimensions": 4}, "gives 3 dimensions, and not 4"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_embedded_is_refused(server, texts, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        embed(server, texts, **options)


def test_a_model_that_lacks_the_names_is_told_what_the_route_needs(server):
    answer = server.fetch("/v1/rerank", {"model": "plain", "query": "a", "documents": ["a"]})
    assert answer.status == 400 and b"the fields query and text, and the terminal score" in answer.body


def test_documents_come_best_first(server):
    body = {"model": "vectors", "query": "a dog", "documents": DOCUMENTS}
    answer = json.loads(server.fetch("/v1/rerank", body | {"top_n": 2}).body)
    assert answer["results"] == [
        {"index": 1, "relevance_score": 2, "document": {"text": "a dog barks"}},
        {"index": 0, "relevance_score": 1, "document": {"text": "a cat"}},
    ]
    assert answer["usage"]["total_tokens"] == 6
    bare = json.loads(server.fetch("/v1/rerank", body | {"return_documents": False}).body)
    assert bare["results"][2] == {"index": 2, "relevance_score": 0}
    assert json.loads(server.fetch("/v1/rerank", body | {"documents": []}).body)["results"] == []


@pytest.mark.parametrize("value", ["[[1.0], [2.0]]", "['a']", "[]"])
def test_a_terminal_that_gives_no_one_vector_is_the_models_fault(serving, tmp_path, value):
    code = (
        f"import msr_framework as msr\n@msr.stage\ndef odd(text: str) -> list[float]:\n    return {value}\n"
    )
    (tmp_path / "odd.py").write_text(code)
    lines = ["schema_version = 1", "terminals.embedding = 'odd:data'", "stages.odd.runner = 'odd.py:odd'"]
    (tmp_path / "topology.toml").write_text("\n".join([*lines, "stages.odd.inputs.text = 'request:text'"]))
    with serving({"odd": msr.Engine.load(tmp_path)}) as server:
        answer = server.fetch("/v1/embeddings", {"model": "odd", "input": "a"})
    assert answer.status == 500 and b"the terminal 'embedding' of the model 'odd' did not give" in answer.body
