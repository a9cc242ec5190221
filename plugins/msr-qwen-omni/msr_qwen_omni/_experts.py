"""The mixture of experts, for any number of tokens on any device."""

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from msr_llm.parts import GatedMlp


@attrs.frozen
class SharedExpert:
    """One that every token passes through."""

    mlp: GatedMlp
    gate: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.gate).sigmoid() * self.mlp(x)


@attrs.frozen
class Mixture:
    router: Tensor
    gate_up: Tensor
    down: Tensor
    chosen: int
    normalise: bool
    shared: SharedExpert | None

    def __call__(self, x: Tensor) -> Tensor:
        shares, experts = F.linear(x, self.router).softmax(-1, dtype=torch.float32).topk(self.chosen)
        if self.normalise:
            shares = shares / shares.sum(-1, keepdim=True)
        y = (self._each(x, experts) * shares.to(x.dtype)[..., None]).sum(1)
        return y if self.shared is None else y + self.shared(x)

    def step(self, x: Tensor, rows: Tensor) -> Tensor:
        """For a GPU's decoding steps: parts to be summed, fp32 `[parts, tokens, hidden]`."""
        from msr_qwen_omni._kernels import mix, route

        experts, shares = route(x, rows, self.router, self.chosen, self.normalise)
        parts = shares.new_empty(self.chosen + (self.shared is not None), *x.shape)
        mix(x, experts, shares, self.gate_up, self.down, parts[: self.chosen])
        if self.shared is not None:
            parts[-1] = self.shared(x)
        return parts

    def _each(self, x: Tensor, experts: Tensor) -> Tensor:
        """`[tokens, chosen, hidden]`, by one product for each expert over all its tokens."""
        ranked, order = experts.flatten().sort(stable=True)
        every = torch.arange(len(self.router), device=x.device)
        ends = torch.searchsorted(ranked, every, right=True, out_int32=True)
        gate, up = F.grouped_mm(x[order // self.chosen], self.gate_up.mT, offs=ends).chunk(2, dim=-1)
        y = F.grouped_mm(F.silu(gate) * up, self.down.mT, offs=ends)
        return torch.empty_like(y).index_copy_(0, order, y).view(len(x), self.chosen, -1)
