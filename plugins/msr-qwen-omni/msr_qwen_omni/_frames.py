"""One frame of speech for every slot: the talker's step, then the code predictor's for each further code."""

import random
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from msr_llm.parts import Sampling, open_decoder
from msr_qwen_omni._config import TalkerConfig
from msr_qwen_omni._positions import Cursors
from msr_qwen_omni._voice import Voice

# As in transformers' generate.
TOP_K = 50
PREDICTOR_TOP_P = 0.8
CONTROL_CODES = 1024


def sampling_of(config: TalkerConfig, seed: int) -> tuple[Sampling, Sampling]:
    """How a frame's first code is drawn, and how the others are."""
    # Seeds of their own, so that neither shares its noise with the other or with the thinker.
    seeds = random.Random(seed)
    first = Sampling(
        temperature=config.temperature,
        top_k=TOP_K,
        # `Sampling`'s range. A penalty at its edge already outweighs any logit.
        repetition_penalty=min(max(config.repetition_penalty, 0.01), 100),
        seed=seeds.getrandbits(64),
    )
    temperature = 0 if first.greedy else 1
    return first, Sampling(
        temperature=temperature, top_k=TOP_K, top_p=PREDICTOR_TOP_P, seed=seeds.getrandbits(64)
    )


class Frames:
    def __init__(self, voice: Voice, config: TalkerConfig, slots: int, max_seq: int) -> None:
        self._voice, self._config = voice, config
        self.talker = open_decoder(voice.talker, slots, max_seq)
        self._predictor = open_decoder(voice.predictor, slots, len(voice.heads))
        device, vocab = self.talker.device, len(voice.heads[0])
        self._first = self.talker.samplers(vocab)
        self._others = self._predictor.samplers(voice.predictor.shape.vocab)
        self._cursors = Cursors(slots, device)
        self._text = voice.heads[0].new_zeros(slots, voice.talker.shape.hidden)
        # The embeddings of each slot's last frame, summed.
        self._sound = torch.zeros_like(self._text)
        self._barred = torch.arange(vocab, device=device) >= vocab - CONTROL_CODES
        self._barred[voice.config.codec_eos_token_id] = False
        self._places = [torch.full_like(self._cursors.places, n) for n in range(len(voice.heads))]

    def capture(self) -> None:
        self._replay = self.talker.repeatable(self._forward)

    def begin(self, slot: int, seed: int) -> None:
        first, others = sampling_of(self._config, seed)
        self._first.begin(slot, (), first, ())
        self._others.begin(slot, (), others, ())
        self._sound[slot] = self._voice.embeddings[0][self._voice.config.codec_bos_id]

    def feed(self, slot: int, text: Tensor) -> None:
        self._text[slot] = text

    def step(self, cursors: Mapping[int, tuple[int, int]]) -> Tensor:
        """`[slots, codes]`, on the CPU, given the place and the position of each slot that was fed."""
        self._cursors.set(cursors)
        return self._replay().cpu()

    def _forward(self) -> Tensor:
        voice, cursors, rows = self._voice, self._cursors, self._cursors.rows
        hidden = self.talker.step(self._sound + self._text, rows, cursors.places, cursors.positions)
        logits = F.linear(hidden, voice.heads[0]).masked_fill(self._barred, -torch.inf)
        codes = [self._first(logits, rows).long()]
        embeds = [voice.embeddings[0][codes[0]]]
        self._predict(hidden, 0)
        for group in range(1, len(voice.heads)):
            logits = F.linear(self._predict(embeds[-1], group), voice.heads[group])
            codes.append(self._others(logits, rows).long())
            embeds.append(voice.embeddings[group][codes[-1]])
        self._sound.copy_(torch.where(rows[:, None] >= 0, torch.stack(embeds, 1).sum(1), self._sound))
        return torch.stack(codes, 1)

    def _predict(self, x: Tensor, place: int) -> Tensor:
        return self._predictor.step(x, self._cursors.rows, self._places[place], self._places[place])
