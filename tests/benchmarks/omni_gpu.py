"""Qwen3-Omni beside transformers' generate: the wait for first audio, and for a whole spoken reply.

Both run on the same seeded random bf16 weights of the published shapes, made on the device (66 GiB), and
write the same numbers of tokens and frames. transformers gives no audio until it has all of it. Each
contender is warmed up with a request like the one that is timed, and the ratios are to the quicker peer.
Every request has audio of its own, so that none finds its prompt in a cache.

    python tests/benchmarks/omni_gpu.py           # needs a GPU with 80 GB
    python tests/benchmarks/omni_gpu.py --alone   # without transformers, which takes two minutes
    python tests/benchmarks/omni_gpu.py --tiny    # only tries the script, on any device
"""

import argparse
import itertools
import runpy
import tempfile
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from measure import in_turns, report
from torch.nn.attention import SDPBackend, sdpa_kernel

import msr_framework as msr

PLUGIN = Path(__file__).resolve().parents[2] / "plugins" / "msr-qwen-omni"
seeded = SimpleNamespace(**runpy.run_path(str(PLUGIN / "tests" / "seeded.py")))


class InMemory(dict):
    """Stands for the checkpoint's shards, so that the engine takes the peer's very tensors."""

    def read(self, name, *shape):
        return self[name].view(shape)


def load_engine(model, folder, frames):
    shared = msr.SharedResources()
    mapped = model.device.type == "cuda"
    shared.get(("qwen-omni", folder, mapped), lambda: InMemory(seeded.published_names(model)))
    stages = ("hearing", "vision", "thinker", "talker", "vocoder")
    overrides = {f"stages.{stage}.artifact": str(folder) for stage in stages}
    overrides["stages.talker.config.max_frames"] = frames
    return msr.Engine.load("qwen3-omni", shared, overrides=overrides)


def ours(engine, requests, tokens, frames):
    start, running = time.perf_counter(), []
    for fields in requests:
        payload = {f"request:{name}": value for name, value in fields.items()}
        payload["request:sampling"] = {"max_tokens": tokens}
        sinks = {"text": msr.StreamChannel(), "audio": msr.AudioStreamChannel()}
        running.append((engine.submit(payload, msr.Sinks(**sinks)), iter(sinks["audio"])))
    for _, audio in running:
        next(audio)
    first = time.perf_counter() - start
    responses = [request.result() for request, _ in running]
    whole = time.perf_counter() - start
    for response in responses:
        assert response.ok, response.error
        counts = response.stage_diagnostics
        assert (counts["thinker"]["completion_tokens"], counts["talker"]["frames"]) == (tokens, frames)
        assert not counts["thinker"]["cached_tokens"]
    return {"first_audio_s": first, "whole_reply_s": whole}


def theirs(reference, fields, tokens, frames):
    start = time.perf_counter()
    reply, codes, _ = reference.generate(reference.inputs(**fields), tokens, frames)
    whole = time.perf_counter() - start
    assert (len(reply), len(codes)) == (tokens, frames)
    return {"first_audio_s": whole, "whole_reply_s": whole}


def without_cudnn(*request):
    """cuDNN's attention plans anew for each length, and may be slower even once it has."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return theirs(*request)


def question(seed):
    """Three seconds of sound, and a line of text."""
    samples = 0.1 * torch.randn(48_000, generator=torch.Generator().manual_seed(seed))
    return {"audio": msr.Audio(samples, 16_000), "prompt": "Answer this in a sentence."}


def compare(engine, reference, tokens, frames, rounds):
    fresh = map(question, itertools.count())
    peers = {
        "transformers": lambda: theirs(reference, next(fresh), tokens, frames),
        "transformers, no cuDNN attention": lambda: without_cudnn(reference, next(fresh), tokens, frames),
    }
    contenders = {
        "msr": lambda: ours(engine, [next(fresh)], tokens, frames),
        "msr, 8 at once (the slowest)": lambda: ours(engine, [*itertools.islice(fresh, 8)], tokens, frames),
    }
    figures = in_turns(contenders if reference is None else peers | contenders, rounds)
    if reference is not None:
        peer = min(figures[name]["whole_reply_s"] for name in peers)
        for times in figures.values():
            times |= {"sooner": peer / times["first_audio_s"], "faster": peer / times["whole_reply_s"]}
    return [{"runtime": name, "tokens": tokens, "frames": frames} | times for name, times in figures.items()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--alone", action="store_true")
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--frames", type=int, default=50, help="of 80 ms each")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Passing `repetition_penalty`")
    on_gpu = torch.cuda.is_available()
    config = seeded.make_config(full_size=not options.tiny)
    model = seeded.make_model(config, *(("cuda", torch.bfloat16) if on_gpu else ()))
    if on_gpu:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    parameters = sum(weight.numel() for weight in model.parameters())
    device = torch.cuda.get_device_name() if on_gpu else "CPU"
    print(f"{device}; {parameters / 1e9:.1f}B parameters; transformers {transformers.__version__}")
    with tempfile.TemporaryDirectory() as scratch:
        seeded.save_settings(config, folder := Path(scratch))
        reference = None if options.alone else seeded.Reference(model, folder)
        with load_engine(model, folder, options.frames) as engine:
            report("omni_gpu", compare(engine, reference, options.tokens, options.frames, options.rounds))
    if on_gpu:
        print(
            f"peak device memory, both runtimes together: {torch.cuda.max_memory_reserved() / 2**30:.1f} GiB"
        )


if __name__ == "__main__":
    main()
