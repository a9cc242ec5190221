"""A stack's mixers in the form that the kernels take, each with its layer's slots."""

from collections.abc import Sequence

import torch
from torch import Tensor

from msr_kernels.cuda.convolution import GatedConvolution
from msr_kernels.cuda.delta import Delta, Sizes, Work
from msr_llm._model.states import DeltaRule, Mixer, ShortConv


def slot_size(mixer: Mixer) -> int:
    """How many fp32 numbers its kernels keep for a request."""
    return sizes_of(mixer).state_size if isinstance(mixer, DeltaRule) else mixer.state_size


def sizes_of(rule: DeltaRule) -> Sizes:
    return Sizes(
        rule.key_heads, rule.key_dim, rule.value_heads, rule.value_dim, rule.tiled, rule.taps.shape[1]
    )


def fused_mixers(
    mixers: Sequence[Mixer], states: Sequence[Tensor], max_tokens: int
) -> list[Delta | GatedConvolution]:
    rules = [sizes_of(it) for it in mixers if isinstance(it, DeltaRule)]
    work = Work.for_any(rules, max_tokens, states[0].device) if rules else None

    def fused(mixer: Mixer, slots: Tensor) -> Delta | GatedConvolution:
        assert isinstance(mixer, DeltaRule | ShortConv)
        taps = mixer.taps.float().T.contiguous()
        if isinstance(mixer, ShortConv):
            return GatedConvolution(taps, mixer.bias, slots)
        assert work is not None
        rates = torch.stack([mixer.decay.float(), mixer.step_bias.float()], 1)
        return Delta(sizes_of(mixer), taps, rates, mixer.norm, slots, work)

    return [fused(mixer, slots) for mixer, slots in zip(mixers, states, strict=True)]
