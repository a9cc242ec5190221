"""The toolkit for packages that add an architecture to `llm.backbone`, or build a stage like it.

- A family, which the kernels run: a subclass of `Family`, which may raise `Unsupported`. Its `Gguf` describes
  its files, whose `Keys` it reads.
- Its parts: a `Transformer` has a `Stack` of `Layer`s of a `Shape`, which are made of `Norm`, `Rotary`,
  `GatedMlp` or a `SteppedMlp`, and `Product`s such as `Linear`. `read_layer`, `read_mlp` and `read_linear`
  make them from `Weights`, which come from `Tensors`.
- Further parts: a `Mixture` of `Experts` with its `SharedExpert`, and the activation `Clamped`; a
  `StateLayer`, whose `Mixer` is a `DeltaRule` or a `ShortConv`; and `LayerInputs` for each `InputGate`.
- How its model replies, where the chat template does not show it: `ThoughtMarks`, and a `CallFormat` with its
  `Arguments`.
- How it sees: its `Vision` cuts a picture into a `Tiling`, and reads a `Tower` of `Block`s from
  `TowerWeights`, with `chain` and `squares`. An `Mmproj` reads its GGUF files. A `Grid` places a picture.
- A model in plain torch: `Architecture` and `Model`.
- A stage of your own: `open_engine` runs a `Transformer` as a `TokenEngine`, which makes a `Generation` of
  each `Prompt`. `open_decoder` runs a `Stack` as a `Decoder`, in a loop of your own. A `Sampler` follows a
  `Sampling` and its `seed_of`.
- Chat for such a stage: `read_messages`, `ChatTemplate` and `ChatSampling` take the backbone's messages and
  options, with its defaults. A `Reader` from `Readers` sorts a reply's tokens into text and reasoning.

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
    "msr_llm._model.architecture": ("Architecture", "Model", "Unsupported"),
    "msr_llm._model.family": ("Family", "Transformer"),
    "msr_llm._model.gguf": ("Gguf", "Keys"),
    "msr_llm._model.experts": ("Experts", "Mixture", "SharedExpert"),
    "msr_llm._model.layers": (
        "Clamped",
        "GatedMlp",
        "InputGate",
        "Layer",
        "Norm",
        "Rotary",
        "Shape",
        "SteppedMlp",
    ),
    "msr_llm._model.replies": ("Arguments", "CallFormat", "ThoughtMarks"),
    "msr_llm._model.states": ("DeltaRule", "Mixer", "ShortConv", "StateLayer"),
    "msr_llm._model.stack": ("LayerInputs", "Stack", "read_layer", "read_linear", "read_mlp"),
    "msr_llm._model.tower": ("Block", "Tower", "TowerWeights", "chain", "squares"),
    "msr_llm._model.vision": ("Grid", "Mmproj", "Tiling", "Vision"),
    "msr_llm._model.weights": ("Weights",),
    "msr_llm._chat.prompt": ("ChatTemplate",),
    "msr_llm._engine.sampler": ("Sampler", "seed_of"),
    "msr_llm._engine.portable.decoder": ("Decoder",),
}

if TYPE_CHECKING:
    from msr_framework.modeling import Tensors as Tensors
    from msr_kernels.products import Linear as Linear
    from msr_kernels.products import Product as Product
    from msr_llm._chat.general import read_messages as read_messages
    from msr_llm._chat.prompt import ChatTemplate as ChatTemplate
    from msr_llm._chat.questions import Readers as Readers
    from msr_llm._chat.reader import Reader as Reader
    from msr_llm._config import ChatSampling as ChatSampling
    from msr_llm._config import Sampling as Sampling
    from msr_llm._engine.engine import TokenEngine as TokenEngine
    from msr_llm._engine.generation import Generation as Generation
    from msr_llm._engine.generation import Prompt as Prompt
    from msr_llm._engine.portable.decoder import Decoder as Decoder
    from msr_llm._engine.sampler import Sampler as Sampler
    from msr_llm._engine.sampler import seed_of as seed_of
    from msr_llm._loading.choose import open_decoder as open_decoder
    from msr_llm._loading.choose import open_engine as open_engine
    from msr_llm._model.architecture import Architecture as Architecture
    from msr_llm._model.architecture import Model as Model
    from msr_llm._model.architecture import Unsupported as Unsupported
    from msr_llm._model.experts import Experts as Experts
    from msr_llm._model.experts import Mixture as Mixture
    from msr_llm._model.experts import SharedExpert as SharedExpert
    from msr_llm._model.family import Family as Family
    from msr_llm._model.family import Transformer as Transformer
    from msr_llm._model.gguf import Gguf as Gguf
    from msr_llm._model.gguf import Keys as Keys
    from msr_llm._model.layers import Clamped as Clamped
    from msr_llm._model.layers import GatedMlp as GatedMlp
    from msr_llm._model.layers import InputGate as InputGate
    from msr_llm._model.layers import Layer as Layer
    from msr_llm._model.layers import Norm as Norm
    from msr_llm._model.layers import Rotary as Rotary
    from msr_llm._model.layers import Shape as Shape
    from msr_llm._model.layers import SteppedMlp as SteppedMlp
    from msr_llm._model.replies import Arguments as Arguments
    from msr_llm._model.replies import CallFormat as CallFormat
    from msr_llm._model.replies import ThoughtMarks as ThoughtMarks
    from msr_llm._model.stack import LayerInputs as LayerInputs
    from msr_llm._model.stack import Stack as Stack
    from msr_llm._model.stack import read_layer as read_layer
    from msr_llm._model.stack import read_linear as read_linear
    from msr_llm._model.stack import read_mlp as read_mlp
    from msr_llm._model.states import DeltaRule as DeltaRule
    from msr_llm._model.states import Mixer as Mixer
    from msr_llm._model.states import ShortConv as ShortConv
    from msr_llm._model.states import StateLayer as StateLayer
    from msr_llm._model.tower import Block as Block
    from msr_llm._model.tower import Tower as Tower
    from msr_llm._model.tower import TowerWeights as TowerWeights
    from msr_llm._model.tower import chain as chain
    from msr_llm._model.tower import squares as squares
    from msr_llm._model.vision import Grid as Grid
    from msr_llm._model.vision import Mmproj as Mmproj
    from msr_llm._model.vision import Tiling as Tiling
    from msr_llm._model.vision import Vision as Vision
    from msr_llm._model.weights import Weights as Weights
else:

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return vars(import_module(home))[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
