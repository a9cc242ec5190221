"""The toolkit for model families that extend the backbone.

A family whose decoder `llm.backbone` cannot run builds its own stage from these, and so takes the same
messages and sampling options and streams text in the same way.

- A request: `read_messages`, `ChatTemplate`, `Sampling`, `Sampler`, `seed_of` and `Detokenizer`.
- Weights: `Tensors` reads a safetensors file or its shards, one tensor at a time.
- A decoder: `Layer`, of a `Shape`, from `Linear`, `Norm` and `GatedMlp` or any other feed-forward callable.
  It attends through a callback, such as `KvCache.attend` over `Span`s.
- The same layer in Triton kernels, for bf16 on a GPU: `add_norm`, `rotate_and_store`, `TokenAttention` for
  decoding, and `attend_tiles` with `cut_tiles` for prompts.

Each is imported on first use, so a config class can extend `Sampling` without importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

_HOMES = {
    "_cache": ("KvCache", "Span"),
    "_checkpoint": ("Shape", "Tensors"),
    "_config": ("Sampling",),
    "_cuda._attention": ("TokenAttention", "attend_tiles", "cut_tiles"),
    "_cuda._norm": ("add_norm",),
    "_cuda._rotary": ("rotate_and_store",),
    "_decoder": ("GatedMlp", "Layer", "Linear", "Norm"),
    "_detokenizer": ("Detokenizer",),
    "_prompt": ("ChatTemplate", "read_messages"),
    "_sampler": ("Sampler", "seed_of"),
}

if TYPE_CHECKING:
    from msr_llm._cache import KvCache as KvCache
    from msr_llm._cache import Span as Span
    from msr_llm._checkpoint import Shape as Shape
    from msr_llm._checkpoint import Tensors as Tensors
    from msr_llm._config import Sampling as Sampling
    from msr_llm._cuda._attention import TokenAttention as TokenAttention
    from msr_llm._cuda._attention import attend_tiles as attend_tiles
    from msr_llm._cuda._attention import cut_tiles as cut_tiles
    from msr_llm._cuda._norm import add_norm as add_norm
    from msr_llm._cuda._rotary import rotate_and_store as rotate_and_store
    from msr_llm._decoder import GatedMlp as GatedMlp
    from msr_llm._decoder import Layer as Layer
    from msr_llm._decoder import Linear as Linear
    from msr_llm._decoder import Norm as Norm
    from msr_llm._detokenizer import Detokenizer as Detokenizer
    from msr_llm._prompt import ChatTemplate as ChatTemplate
    from msr_llm._prompt import read_messages as read_messages
    from msr_llm._sampler import Sampler as Sampler
    from msr_llm._sampler import seed_of as seed_of
else:

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return vars(import_module(f"msr_llm.{home}"))[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
