"""Each client gets embeddings that put like texts together, and LiteLLM a reranking."""

import litellm
import numpy as np
import openai
import pytest
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings

QUESTION = "Which animal is making a noise?"
TEXTS = ["Interest rates fell in March.", "The dog is barking loudly.", "Lisbon lies on the Tagus."]
pytestmark = pytest.mark.filterwarnings("ignore:.*`ReadOnly` qualifier")


@pytest.fixture
def url(serve):
    return serve("embed", "rerank")


def check(vectors):
    question, *texts = vectors = np.array(vectors)
    assert vectors.shape == (4, 384) and np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-3)
    assert np.argmax(texts @ question) == 1


def test_the_openai_client_gets_the_same_vectors_in_base64_and_as_numbers(url):
    with openai.OpenAI(base_url=url, api_key="unused") as client:
        asked = {"model": "text-embedding-3-small", "input": [QUESTION, *TEXTS]}
        packed, plain = (
            client.embeddings.create(**asked, **more) for more in ({}, {"encoding_format": "float"})
        )
        short = client.embeddings.create(**asked, dimensions=64)
    check([item.embedding for item in packed.data])
    assert all(np.dot(a.embedding, b.embedding) > 0.999 for a, b in zip(packed.data, plain.data, strict=True))
    assert packed.usage.prompt_tokens > 20 and len(short.data[0].embedding) == 64


def test_langchain_finds_the_nearest_text(url):
    embeddings = OpenAIEmbeddings(
        model="embed", base_url=url, api_key="unused", check_embedding_ctx_length=False
    )
    check(embeddings.embed_documents([QUESTION, *TEXTS]))
    [found] = InMemoryVectorStore.from_texts(TEXTS * 400, embeddings).similarity_search(QUESTION, k=1)
    assert found.page_content == TEXTS[1]


def test_litellm_gets_embeddings(url):
    answer = litellm.embedding("openai/embed", [QUESTION, *TEXTS], api_base=url, api_key="unused")
    check([item["embedding"] for item in answer.data])


@pytest.mark.parametrize("provider", ["hosted_vllm", "jina_ai"])
def test_litellm_gets_a_reranking(url, provider):
    answer = litellm.rerank(f"{provider}/rerank", QUESTION, TEXTS, top_n=2, api_base=url, api_key="unused")
    best, second = answer.results
    assert (best["index"], best["document"]["text"]) == (1, TEXTS[1])
    assert best["relevance_score"] > second["relevance_score"]
