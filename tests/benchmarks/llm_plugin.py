"""The manual's Phi-3 package, installed from outside, beside our Llama on the same shape on the CPU.

Both have the layers of Phi-3 mini, fewer of them, with seeded weights and SmolLM2's tokenizer. Rates are
measured as in `llm_cpu.py`.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import seeded
from llm_cpu import MODEL, WORK, Msr, rate_rows, warmed_up
from measure import Apart, checkpoint_folder, report

PAGE = Path(__file__).parents[2] / "docs" / "architectures.md"
SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "max_position_embeddings": 4096,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}


def install(scratch):
    """Builds the package from the manual's text, and gives the folder that pip put it in."""
    (source := scratch / "msr-phi3").mkdir()
    for name, kind in (("pyproject.toml", "toml"), ("msr_phi3.py", "python")):
        written = re.search(rf"`{name}`:\n\n```{kind}\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
        (source / name).write_text(written[1])
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    subprocess.run([*pip, "--target", scratch / "site", source], check=True)
    return scratch / "site"


def contender(folder, site, model_type, layers):
    folder.mkdir()
    seeded.write_model(folder, model_type=model_type, num_hidden_layers=layers, **SHAPE)
    for file in checkpoint_folder(MODEL).glob("tokenizer*.json"):
        shutil.copyfile(file, folder / file.name)
    sys.path.append(str(site))
    made = warmed_up(Msr, None, str(folder))
    assert ("msr_phi3" in sys.modules) == (model_type == "phi3")
    assert made.backend == "native"
    return made


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        # So that the weights converted from this run's checkpoints go with them.
        os.environ["MSR_CACHE"], site = str(scratch / "cache"), install(scratch)
        contenders = {
            label: Apart(contender, scratch / kind, site, kind, args.layers)
            for label, kind in (("msr-phi3", "phi3"), ("Llama", "llama"))
        }
        report("llm_plugin", rate_rows(contenders, WORK, args.rounds))


if __name__ == "__main__":
    main()
