"""The toolkit for packages that add an architecture to `llm.backbone`, or build a stage like it.

- An architecture: `Architecture` and `Model`, which read their `Weights` and attend through `Attend`.
- A Llama-style decoder, described once: a `Stack` of `Layer`s of a `Shape`, with a `Rotary`. `read_layer` and
  `read_mlp` make them from `Linear`, `Norm` and `GatedMlp`, or from any other feed-forward callable.
- A stage of your own: `open_decoder` runs a `Stack` as a `Decoder`, in torch or in Triton kernels, with a
  cache and `Samplers`, which follow a `Sampling` and its `seed_of`. `read_messages`, `ChatTemplate` and
  `ChatSampling` let it take the same messages and options as the backbone, with the same defaults. `Readers`
  sort a reply's tokens into text and reasoning as it does, and `Detokenizer` only makes text of them.
- What those are made of: `Tensors`, `Sampler`, `KvCache` with its `Span`s, and `rotate`; and for bf16 on a
  GPU, `add_norm`, `rotate_and_store`, `TokenAttention`, and `attend_tiles` with `cut_tiles`.

Each is imported on first use, so a config class can extend `ChatSampling` without importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

_HOMES = {
    "msr_framework.modeling": ("Tensors",),
    "msr_kernels.products": ("Linear", "Product"),
    "msr_llm._chat.general": ("read_messages",),
    "msr_llm._chat.questions": ("Readers",),
    "msr_llm._chat.reader": ("Reader",),
    "msr_llm._loading.choose": ("open_decoder", "open_engine"),
    "msr_llm._engine.engine": ("TokenEngine",),
    "msr_llm._engine.generation": ("Generation", "Prompt"),
    "msr_llm._config": ("ChatSampling", "Sampling"),
    "msr_kernels.cuda.attention": ("TokenAttention", "attend_tiles", "cut_tiles"),
    "msr_kernels.cuda.norm": ("add_norm",),
    "msr_kernels.cuda.rotary": ("rotate_and_store",),
    "msr_llm._chat.detokenizer": ("Detokenizer",),
    "msr_llm._model.architecture": ("Architecture", "Model", "Unsupported"),
    "msr_llm._model.family": ("Family", "Transformer"),
    "msr_llm._model.gguf": ("Gguf", "Keys"),
    "msr_llm._model.layers": (
        "Attend",
        "GatedMlp",
        "Layer",
        "Norm",
        "Rotary",
        "Shape",
        "SteppedMlp",
        "rotate",
    ),
    "msr_llm._model.stack": ("Stack", "read_layer", "read_linear", "read_mlp"),
    "msr_llm._model.weights": ("Weights",),
    "msr_llm._chat.prompt": ("ChatTemplate",),
    "msr_llm._engine.sampler": ("Sampler", "Samplers", "seed_of"),
    "msr_llm._engine.portable.cache": ("KvCache", "Span"),
    "msr_llm._engine.portable.decoder": ("Decoder",),
}

if TYPE_CHECKING:
    from msr_framework.modeling import Tensors as Tensors
    from msr_kernels.cuda.attention import TokenAttention as TokenAttention
    from msr_kernels.cuda.attention import attend_tiles as attend_tiles
    from msr_kernels.cuda.attention import cut_tiles as cut_tiles
    from msr_kernels.cuda.norm import add_norm as add_norm
    from msr_kernels.cuda.rotary import rotate_and_store as rotate_and_store
    from msr_kernels.products import Linear as Linear
    from msr_kernels.products import Product as Product
    from msr_llm._chat.detokenizer import Detokenizer as Detokenizer
    from msr_llm._chat.general import read_messages as read_messages
    from msr_llm._chat.prompt import ChatTemplate as ChatTemplate
    from msr_llm._chat.questions import Readers as Readers
    from msr_llm._chat.reader import Reader as Reader
    from msr_llm._config import ChatSampling as ChatSampling
    from msr_llm._config import Sampling as Sampling
    from msr_llm._engine.engine import TokenEngine as TokenEngine
    from msr_llm._engine.generation import Generation as Generation
    from msr_llm._engine.generation import Prompt as Prompt
    from msr_llm._engine.portable.cache import KvCache as KvCache
    from msr_llm._engine.portable.cache import Span as Span
    from msr_llm._engine.portable.decoder import Decoder as Decoder
    from msr_llm._engine.sampler import Sampler as Sampler
    from msr_llm._engine.sampler import Samplers as Samplers
    from msr_llm._engine.sampler import seed_of as seed_of
    from msr_llm._loading.choose import open_decoder as open_decoder
    from msr_llm._loading.choose import open_engine as open_engine
    from msr_llm._model.architecture import Architecture as Architecture
    from msr_llm._model.architecture import Model as Model
    from msr_llm._model.architecture import Unsupported as Unsupported
    from msr_llm._model.family import Family as Family
    from msr_llm._model.family import Transformer as Transformer
    from msr_llm._model.gguf import Gguf as Gguf
    from msr_llm._model.gguf import Keys as Keys
    from msr_llm._model.layers import Attend as Attend
    from msr_llm._model.layers import GatedMlp as GatedMlp
    from msr_llm._model.layers import Layer as Layer
    from msr_llm._model.layers import Norm as Norm
    from msr_llm._model.layers import Rotary as Rotary
    from msr_llm._model.layers import Shape as Shape
    from msr_llm._model.layers import SteppedMlp as SteppedMlp
    from msr_llm._model.layers import rotate as rotate
    from msr_llm._model.stack import Stack as Stack
    from msr_llm._model.stack import read_layer as read_layer
    from msr_llm._model.stack import read_linear as read_linear
    from msr_llm._model.stack import read_mlp as read_mlp
    from msr_llm._model.weights import Weights as Weights
else:

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return vars(import_module(home))[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
