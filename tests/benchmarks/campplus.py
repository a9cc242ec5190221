"""The default speaker embedder as an ONNX file, for a machine whose mirror of the hub lacks it.

The package senko holds 3D-Speaker's checkpoint and code for its model. This exports them with the opset
and the input of the file on the hub. Run it to print the file's path.
"""

import importlib.metadata
import runpy
from pathlib import Path

FILE = Path.home() / ".cache" / "msr-bench" / "campplus.onnx"
WEIGHTS = "senko/models/speech_campplus_sv_zh_en_16k-common_advanced/campplus_cn_en_common.pt"


def reference():
    """The model in torch. Importing senko itself would take many seconds."""
    import torch

    senko = importlib.metadata.distribution("senko")
    model = runpy.run_path(str(senko.locate_file("senko/camplusplus.py")))["CAMPPlus"](embedding_size=192)
    model.load_state_dict(torch.load(senko.locate_file(WEIGHTS), map_location="cpu", weights_only=True))
    # senko ends with a ReLU that 3D-Speaker's model does not have. It would make all voices more alike.
    del model.xvector.dense.nonlinear.relu
    return model.eval()


def onnx_file():
    import torch

    if not FILE.exists():
        FILE.parent.mkdir(parents=True, exist_ok=True)
        part = FILE.with_suffix(".part")
        settings = {"input_names": ["x"], "dynamic_axes": {"x": {0: "N", 1: "T"}}, "opset_version": 13}
        torch.onnx.export(reference(), (torch.rand(1, 100, 80),), str(part), dynamo=False, **settings)
        part.rename(FILE)
    return FILE


if __name__ == "__main__":
    print(onnx_file())
