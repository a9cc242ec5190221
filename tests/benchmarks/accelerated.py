"""`msr_kernels.accelerate` on transformers' stock encoders, beside the same models in fp32 torch, on the CPU.

The cosines are of the last hidden states: the least among the texts or pictures, and among single tokens.
"""

import argparse
from functools import partial

import clips
import torch
from measure import Apart, in_turns, report, seconds
from PIL import Image, ImageDraw

MODELS = {"bert": "google-bert/bert-base-uncased", "vit": "google/vit-base-patch16-224"}


def texts(name):
    import transformers

    tokenize = partial(transformers.AutoTokenizer.from_pretrained(name), return_tensors="pt")
    passages = [" ".join(clips.SENTENCES[first:] + clips.SENTENCES[:first]) for first in range(0, 32, 4)]
    return {
        "a sentence": dict(tokenize(clips.SENTENCES[4])),
        "128 tokens": dict(tokenize(passages[:1], truncation=True, max_length=128)),
        "8 x 128 tokens": dict(tokenize(passages, truncation=True, max_length=128)),
    }


def pictures():
    """A disc on a fractal, on the scale that the checkpoint reads."""
    images = []
    for n in range(8):
        fractal = Image.effect_mandelbrot((224, 224), (-2 + n / 8, -1.2, 0.6, 1.2 - n / 8), 40)
        image = Image.merge(
            "RGB", [fractal, Image.linear_gradient("L").resize((224, 224)), fractal.rotate(90)]
        )
        ImageDraw.Draw(image).ellipse((20 * n, 30, 20 * n + 70, 100), fill="orange")
        images.append(torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8).view(224, 224, 3))
    pixels = torch.stack(images).permute(0, 3, 1, 2).contiguous() / 127.5 - 1
    return {"a picture": {"pixel_values": pixels[:1]}, "8 pictures": {"pixel_values": pixels}}


def loaded(kind, precision):
    import transformers

    import msr_kernels

    transformers.logging.set_verbosity_error()
    model = transformers.AutoModel.from_pretrained(MODELS[kind], dtype=torch.float32)
    work = texts(MODELS[kind]) if kind == "bert" else pictures()
    return model if precision is None else msr_kernels.accelerate(model, precision=precision), work


def labels(contender):
    return list(contender[1])


@torch.inference_mode()
def states(contender, label):
    model, work = contender
    return model(**work[label]).last_hidden_state.numpy()


def milliseconds(contender, label):
    return 1000 * seconds(partial(states, contender, label))


def compare(kind, args):
    contenders = {"fp32": Apart(loaded, kind, None), "ours": Apart(loaded, kind, args.precision)}
    for label in contenders["fp32"].call(labels):
        outputs = [torch.from_numpy(one.call(states, label)) for one in contenders.values()]
        runs = {name: partial(one.call, milliseconds, label) for name, one in contenders.items()}
        times = in_turns(runs, args.rounds, warmups=0)
        yield {
            "model": MODELS[kind],
            "work": label,
            "fp32 torch, ms": times["fp32"],
            "accelerated, ms": times["ours"],
            "times as fast": times["fp32"] / times["ours"],
            "cosine": float(torch.cosine_similarity(*(one.flatten(1) for one in outputs)).min()),
            "of the worst token": float(torch.cosine_similarity(*outputs, dim=-1).min()),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    report("accelerate", [row for kind in args.models for row in compare(kind, args)])


if __name__ == "__main__":
    main()
