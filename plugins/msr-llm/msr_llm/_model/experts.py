"""A feed-forward part that sends each token to a few of many experts."""

from collections.abc import Sequence

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from msr_llm._model.layers import GatedMlp, Norm

# A product's rounding depends on its shape, and no request's result may depend on whose tokens join it.
_ROWS = 8
EXPERT_NAMES = ("gate_proj", "up_proj", "down_proj")


@attrs.frozen
class Experts:
    """From `weights.experts`. All have the same sizes and activation."""

    mlps: Sequence[GatedMlp]

    def __call__(self, x: Tensor, chosen: Tensor) -> Tensor:
        """`[tokens, hidden]` and the experts of each, `[tokens, chosen]`, to `[tokens, chosen, hidden]`."""
        flat = chosen.flatten()
        out = x.new_empty(len(flat), x.shape[1])
        for expert in flat.unique().tolist():
            for pairs in (flat == expert).nonzero()[:, 0].split(_ROWS):
                rows = F.pad(x[pairs // chosen.shape[1]], (0, 0, 0, _ROWS - len(pairs)))
                out[pairs] = self.mlps[expert](rows)[: len(pairs)]
        return out.view(*chosen.shape, -1)


@attrs.frozen
class SharedExpert:
    """One that every token passes through. `before` and `after` are as in `Mixture`."""

    mlp: GatedMlp
    gate: Tensor | None = None
    """`[1, hidden]`. The sigmoid of its product with a token multiplies the result."""
    before: Tensor | None = None
    after: Norm | None = None

    def __call__(self, x: Tensor) -> Tensor:
        y = self.mlp(x if self.before is None else x * self.before)
        y = y if self.after is None else self.after(y)
        return y if self.gate is None else y * F.linear(x, self.gate).sigmoid()


@attrs.frozen
class Mixture:
    """Sums each token's `chosen` likeliest experts, by their shares of the router's softmax."""

    router: Tensor
    """`[experts, hidden]`. It is never quantised, since a near tie sends a token to another expert."""
    experts: Experts
    chosen: int
    normalise: bool = True
    """Whether the shares of the chosen are scaled to sum to one."""
    router_bias: Tensor | None = None
    gains: Tensor | None = None
    """`[experts]`: multiplies each one's share, after that."""
    before: Tensor | None = None
    """`[hidden]`: multiplies the experts' input, but not the router's."""
    after: Norm | None = None
    """Of the chosen experts' sum, before the shared one is added."""
    shared: SharedExpert | None = None

    def __attrs_post_init__(self) -> None:
        if not 0 < self.chosen <= len(self.router):
            raise ValueError(f"a token cannot choose {self.chosen} of {len(self.router)} experts")

    def __call__(self, x: Tensor) -> Tensor:
        bias = None if self.router_bias is None else self.router_bias.float()
        shares, chosen = F.linear(x.float(), self.router.float(), bias).softmax(-1).topk(self.chosen)
        if self.normalise:
            shares = shares / shares.sum(-1, keepdim=True)
        if self.gains is not None:
            shares = shares * self.gains[chosen]
        each = self.experts(x if self.before is None else x * self.before, chosen)
        y = torch.sum(each * shares[..., None], 1).to(x.dtype)
        y = y if self.after is None else self.after(y)
        return y if self.shared is None else y + self.shared(x)
