"""`chat` on the CPU with OLMo 2, through transformers, beside a Llama of its shape in the native step.

The shape is OLMo 2 1B's, both are in int8, and both have the same seeded matrices. The rates are llm_cpu's.
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

import llm_cpu
from measure import Apart, in_turns, report

HIDDEN, INNER, VOCAB = 2048, 8192, 100352
MATRICES = {f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qkvo"} | {
    "mlp.gate_proj": (INNER, HIDDEN),
    "mlp.up_proj": (INNER, HIDDEN),
    "mlp.down_proj": (HIDDEN, INNER),
}
NORMS = {
    "olmo2": (
        "self_attn.q_norm",
        "self_attn.k_norm",
        "post_attention_layernorm",
        "post_feedforward_layernorm",
    ),
    "llama": ("input_layernorm", "post_attention_layernorm"),
}


def make_checkpoints(root, layers):
    """A folder for each model type. The matrices are on the disk once."""
    import torch
    import transformers
    from safetensors.torch import save_file

    torch.manual_seed(0)
    shapes = {"model.embed_tokens.weight": (VOCAB, HIDDEN), "lm_head.weight": (VOCAB, HIDDEN)}
    shapes |= {f"model.layers.{n}.{it}.weight": size for n in range(layers) for it, size in MATRICES.items()}
    drawn = {size: (0.02 * torch.randn(size)).bfloat16() for size in dict.fromkeys(shapes.values())}
    rolled = {name: drawn[size].roll(n, 0) for n, (name, size) in enumerate(shapes.items())}
    save_file(rolled, root / "matrices.safetensors")
    for kind, norms in NORMS.items():
        folder = root / kind
        transformers.AutoTokenizer.from_pretrained(llm_cpu.MODEL).save_pretrained(folder)
        transformers.AutoConfig.for_model(
            kind,
            vocab_size=VOCAB,
            hidden_size=HIDDEN,
            intermediate_size=INNER,
            num_hidden_layers=layers,
            num_attention_heads=16,
            max_position_embeddings=4096,
            eos_token_id=2,
        ).save_pretrained(folder)
        names = [
            "model.norm.weight",
            *(f"model.layers.{n}.{it}.weight" for n in range(layers) for it in norms),
        ]
        save_file({name: torch.ones(HIDDEN).bfloat16() for name in names}, folder / "norms.safetensors")
        (folder / "matrices.safetensors").hardlink_to(root / "matrices.safetensors")
        files = dict.fromkeys(shapes, "matrices.safetensors") | dict.fromkeys(names, "norms.safetensors")
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


class Short(llm_cpu.Msr):
    reply_tokens = 25


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--folder", type=Path, default=Path(tempfile.gettempdir()), help="for the checkpoints"
    )
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work", nargs="+", choices=llm_cpu.WORK, default=list(llm_cpu.WORK))
    args = parser.parse_args()
    root = args.folder / f"olmo2-1b-{args.layers}-layers"
    if not root.exists():
        root.mkdir(parents=True)
        make_checkpoints(root, args.layers)
    names = {"olmo2": "through transformers", "llama": "native"}
    models = {name: Apart(llm_cpu.warmed_up, Short, None, str(root / kind)) for kind, name in names.items()}
    rows = []
    for label, rate in map(llm_cpu.WORK.get, args.work):
        runs = {name: partial(model.call, rate) for name, model in models.items()}
        rates = in_turns(runs, args.rounds, warmups=0)
        rows.append({"work": label, **rates, "ratio": rates["through transformers"] / rates["native"]})
    report("llm_transformers", rows)


if __name__ == "__main__":
    main()
