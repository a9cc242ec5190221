"""all-MiniLM-L6-v2 on texts of mixed length: `embed` beside sentence-transformers and ONNX Runtime.

Each contender has a process of its own, and goes from texts to unit vectors. A peer sorts the texts by
length, and gets the batch size that was quickest in a trial. Over HTTP, 64 clients on the same cores send
one text each. With `--device cuda` the weights are seeded, in MiniLM's shape, and nothing is downloaded.
"""

import argparse
import asyncio
import base64
import contextlib
import json
import os
import random
import re
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from measure import THREADS, Apart, in_turns, report

MODEL, EXPORT = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
PROSE = Path(__file__).with_name("prose.txt")
CLIENTS = 64
REFERENCE = "sentence-transformers"


def mixed_texts(count):
    """From 2 to 180 words, 30 in the median: queries, sentences and paragraphs."""
    chance, words = random.Random(0), PROSE.read_text("utf-8").split()
    lengths = [min(max(round(chance.lognormvariate(3.4, 0.9)), 2), 180) for _ in range(count)]
    return [" ".join(words[chance.randrange(len(words) - length) :][:length]) for length in lengths]


def seeded(folder):
    import torch
    import transformers

    words = sorted(set(re.findall(r"\w+|\S", PROSE.read_text("utf-8").lower())))
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    transformers.BertTokenizer({name: n for n, name in enumerate(names)}).save_pretrained(folder)
    torch.manual_seed(0)
    shape = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
    transformers.BertModel(transformers.BertConfig(**shape, initializer_range=0.05)).save_pretrained(folder)
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    files = {
        "modules.json": [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (path, kind) in enumerate(kinds.items())
        ],
        "sentence_bert_config.json": {"max_seq_length": 256},
        "1_Pooling/config.json": {"word_embedding_dimension": 384, "pooling_mode_mean_tokens": True},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return str(folder)


def ours(artifact, device, listed):
    import torch

    import msr_framework as msr

    overrides = {"stages.embed.artifact": artifact, "lanes.main.device": device}
    engine = msr.Engine.load(
        "embed", overrides=overrides | {"stages.embed.max_batch": 256 if device != "cpu" else 64}
    )

    def as_requests(texts, _):
        channels = [msr.StreamChannel() for _ in texts]
        pairs = zip(texts, channels, strict=True)
        requests = [engine.submit({"request:text": text}, msr.Sinks(embedding=sink)) for text, sink in pairs]
        # The last first, so that this thread does not wake for each.
        for request in reversed(requests):
            request.result()
        return torch.cat([next(channel) for channel in channels]).numpy()

    return (lambda texts, _: engine.generate(texts=texts).embeddings.numpy()) if listed else as_requests


def sentence_transformers(name, device, half=False):
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(name, device=device)
    model = model.half() if half else model
    return lambda texts, size: model.encode(texts, batch_size=size, show_progress_bar=False)


def onnx_runtime(file):
    # It reports usage unless this is set first.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(EXPORT, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(hf_hub_download(EXPORT, file), options, ["CPUExecutionProvider"])

    def embed(texts, size):
        rows = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order, vectors = np.argsort([len(row) for row in rows]), np.empty((len(texts), 384), np.float32)
        for chosen in np.split(order, range(size, len(order), size)):
            ids = np.zeros((len(chosen), len(rows[chosen[-1]])), np.int64)
            for line, number in zip(ids, chosen, strict=True):
                line[: len(rows[number])] = rows[number]
            mask = (ids != 0).astype(np.int64)
            (states,) = session.run(
                None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            )
            vectors[chosen] = (mask[:, None].astype(np.float32) @ states)[:, 0]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def over_http(port):
    """With no HTTP library, since clients and server share the cores."""

    async def client(waiting, vectors):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer):
            for number, text in waiting:
                body = json.dumps({"model": "embed", "input": text, "encoding_format": "base64"}).encode()
                head = "POST /v1/embeddings HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
                writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
                length = re.search(rb"(?i)content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))[1]
                answer = json.loads(await reader.readexactly(int(length)))
                if "data" not in answer:
                    raise RuntimeError(f"the server answered {answer}")
                vectors[number] = np.frombuffer(base64.b64decode(answer["data"][0]["embedding"]), np.float32)

    async def embed(texts):
        waiting, vectors = enumerate(texts), np.empty((len(texts), 384), np.float32)
        await asyncio.gather(*(client(waiting, vectors) for _ in range(CLIENTS)))
        return vectors

    return lambda texts, _: asyncio.run(embed(texts))


def timed(embed, texts, size):
    """Texts a second, and the vectors."""
    start = time.perf_counter()
    vectors = embed(texts, size)
    return len(texts) / (time.perf_counter() - start), np.asarray(vectors, np.float32)


def rate(contender, texts, size):
    return contender.call(timed, texts, size)[0]


def compare(own, peers, sizes, texts, rounds):
    contenders = own | peers
    vectors = {name: one.call(timed, texts, sizes[-1])[1] for name, one in contenders.items()}
    best = {name: max(sizes, key=partial(rate, peer, texts)) for name, peer in peers.items()}
    rates = in_turns(
        {name: partial(rate, one, texts, best.get(name)) for name, one in contenders.items()}, rounds
    )
    for name, found in vectors.items():
        yield {
            "contender": name,
            "batch": best.get(name),
            "texts/s": rates[name],
            f"/ {REFERENCE}": rates[name] / rates[REFERENCE],
            "/ MSR's best": rates[name] / max(rates[one] for one in own),
            "least cosine": float((found * vectors[REFERENCE]).sum(1).min()),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--seeded", action="store_true", help="as on a GPU: no download, ONNX Runtime or HTTP"
    )
    parser.add_argument("--texts", type=int, help="by default 512 on a CPU, and 8,192 on a GPU")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    on_a_gpu = args.device != "cpu"
    texts = mixed_texts(args.texts or (8192 if on_a_gpu else 512))
    with contextlib.ExitStack() as stack:
        is_real = not (on_a_gpu or args.seeded)
        name = MODEL if is_real else seeded(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        artifact = f"hf:{name}" if is_real else name
        own = {
            "MSR, one list": Apart(ours, artifact, args.device, True),
            "MSR, a request for each text": Apart(ours, artifact, args.device, False),
        }
        peers = {REFERENCE: Apart(sentence_transformers, name, args.device)}
        if on_a_gpu:
            peers[f"{REFERENCE}, fp16"] = Apart(sentence_transformers, name, args.device, True)
        if is_real:
            from server_load import serving

            own[f"MSR, {CLIENTS} HTTP clients"] = Apart(
                over_http, stack.enter_context(serving("embed", {}))()
            )
            peers["ONNX Runtime"] = Apart(onnx_runtime, "onnx/model.onnx")
            peers["ONNX Runtime, the export's int8 file"] = Apart(onnx_runtime, "onnx/model_quantized.onnx")
        sizes = (32, 128, 512) if on_a_gpu else (4, 8, 16, 32)
        report("embed_gpu" if on_a_gpu else "embed", list(compare(own, peers, sizes, texts, args.rounds)))


if __name__ == "__main__":
    main()
