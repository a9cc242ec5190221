"""Builds one of transformers' models from our own reading of its weights, and checks that it runs right."""

import logging
import os
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.utils.logging import EmptyTqdm, set_tqdm_hook

from msr_framework.modeling import Tensors
from msr_llm._engine.backend import Feed
from msr_llm._engine.portable.backend import TorchBackend
from msr_llm._engine.through_transformers.backends import BatchedBackend, UnbatchedBackend

_log = logging.getLogger("msr_llm")
# The error in the logits, as a share of their size, that rounding can explain.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.2}


def read_model(config: Any, tensors: Tensors, device: torch.device, dtype: torch.dtype) -> Any:
    """transformers is given tensors and no folder, so it opens no pickle, adapter or code that lies there."""
    cls: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if cls.config_class is not type(config) and cls.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()
    on_cpu = device.type == "cpu"
    weights = {
        name: _widened(tensors.stored(name), dtype) if on_cpu else tensors.stored(name)
        for name in tensors.names()
    }
    # Where the package `kernels` is installed, a few models would download code from the hub.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    # Even a bar that is switched off would start a thread of tqdm's, which never ends.
    hook = set_tqdm_hook(lambda make, args, kwargs: EmptyTqdm(*args, **kwargs))
    try:
        model, report = cls.from_pretrained(
            None,
            config=config,
            state_dict=weights,
            dtype=dtype,
            # Both are set, because config.json could name code on the hub for either. In bf16, a GPU's own
            # attention is very slow for each length that it has not seen, and all are new here.
            attn_implementation="eager" if device.type == "cuda" and dtype == torch.bfloat16 else None,
            experts_implementation=None,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    finally:
        set_tqdm_hook(hook)
    # transformers only warns, and goes on with random weights in their place.
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"the checkpoint has no tensor {missing[0]}; it lacks {len(missing)} in all")
    if mismatched := sorted(report["mismatched_keys"]):
        name, found, expected = mismatched[0]
        raise ValueError(f"{name} has the shape {tuple(found)}, but config.json implies {tuple(expected)}")
    return model.to(device).requires_grad_(False)


def _widened(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """At once, so that no weight is held twice. Only transformers knows which ones may be narrowed."""
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.itemsize < dtype.itemsize else tensor


def open_backend(model: Any, max_seq: int, max_batch: int) -> TorchBackend:
    """Models differ in how they use a cache, so each way is tried on a few tokens before it is trusted."""
    family, fault = model.config.model_type, None
    for kind in (BatchedBackend, UnbatchedBackend):
        try:
            if kind is BatchedBackend and not BatchedBackend.fits(model):
                continue
            _compare(kind(model, 16, 2), model)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            _log.debug("%s does not run %r", kind.__name__, family, exc_info=True)
            fault = error
            continue
        if kind is UnbatchedBackend:
            _log.warning(
                "the state of a %r model cannot be batched or reused, so requests take turns", family
            )
        backend = kind(model, max_seq, max_batch)
        # The first pass claims the cache, so a device that is too small fails the load and not a request.
        backend.forward([Feed(0, 0, [0])])
        return backend
    raise ValueError(f"this {family!r} model cannot be run a token at a time: {fault}") from fault


def _compare(backend: TorchBackend, model: Any) -> None:
    """Two rows of different lengths, decoded together, against one plain pass over each."""
    vocab, steps = model.config.get_text_config(decoder=True).vocab_size, 3
    texts = torch.randint(vocab, (2, 12), generator=torch.Generator().manual_seed(0)).tolist()
    lengths = (2, len(texts[1]) - steps)
    found = [backend.forward([Feed(row, 0, texts[row][:length]) for row, length in enumerate(lengths)])]
    for step in range(steps):
        feeds = [Feed(row, n + step, [texts[row][n + step]]) for row, n in enumerate(lengths)]
        found.append(backend.forward(feeds))
    for row, length in enumerate(lengths):
        plain = model(torch.tensor([texts[row]], device=model.device)).logits[0].float()
        expected = plain[length - 1 : length + steps]
        errors = (torch.stack([logits[row] for logits in found]) - expected).norm(dim=1) / expected.norm(
            dim=1
        )
        # The worst is let off, because rounding now and then tips a token to another expert.
        if not errors.sort().values[-2] <= _TOLERANCE[model.dtype]:
            raise ValueError("its logits then differ from those of one pass over the whole text")
