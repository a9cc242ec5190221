"""One frame of speech for every slot: the talker's step, the code predictor's, and all their sampling."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from msr_qwen_omni._config import TalkerConfig
from msr_qwen_omni._decoder import Cursors, open_decoder
from msr_qwen_omni._voice import Voice

# As in transformers' generate.
TOP_K = 50
PREDICTOR_TOP_P = 0.8
CONTROL_CODES = 1024


class Frames:
    def __init__(self, voice: Voice, config: TalkerConfig, slots: int, max_seq: int) -> None:
        self._voice, self._config = voice, config
        self.talker = open_decoder(voice.talker, slots, max_seq)
        self._predictor = open_decoder(voice.predictor, slots, len(voice.heads))
        self._cursors = Cursors(self.talker)
        device, (vocab, _) = self.talker.device, voice.heads[0].shape
        self._text = voice.heads[0].new_zeros(slots, voice.talker.shape.hidden)
        # The embeddings of each slot's last frame, summed.
        self._sound = torch.zeros_like(self._text)
        self._used = torch.zeros(slots, vocab, dtype=torch.bool, device=device)
        self._barred = torch.arange(vocab, device=device) >= vocab - CONTROL_CODES
        self._barred[voice.config.codec_eos_token_id] = False
        # Randomness is drawn outside the graph, from each seat's own generator.
        self._waits = torch.ones(slots, len(voice.heads), vocab, device=device)
        self._places = [torch.full_like(self._cursors.places, n) for n in range(len(voice.heads))]
        self._greedy = config.temperature < 1e-5

    def capture(self) -> None:
        self._replay = self.talker.repeatable(self._forward)

    def begin(self, slot: int) -> None:
        self._used[slot] = False
        self._sound[slot] = self._voice.embeddings[0][self._voice.config.codec_bos_id]

    def feed(self, slot: int, text: Tensor, generator: torch.Generator) -> None:
        self._text[slot] = text
        if not self._greedy:
            self._waits[slot].exponential_(generator=generator)

    def step(self, cursors: Mapping[int, tuple[int, int]]) -> Tensor:
        """`[slots, codes]`, on the CPU, given the place and the position of each slot that was fed."""
        self._cursors.set({slot: (*cursor, 0) for slot, cursor in cursors.items()})
        return self._replay().cpu()

    def _forward(self) -> Tensor:
        voice, cursors, live = self._voice, self._cursors, (self._cursors.rows >= 0)[:, None]
        hidden = self.talker.step(self._sound + self._text, cursors.rows, cursors.places, cursors.positions)
        codes = [self._first_code(hidden, live)]
        embeds = [voice.embeddings[0][codes[0]]]
        self._predict(hidden, 0)
        for group in range(1, len(voice.heads)):
            logits = F.linear(self._predict(embeds[-1], group), voice.heads[group]).float()
            codes.append(self._choose(logits, group, PREDICTOR_TOP_P))
            embeds.append(voice.embeddings[group][codes[-1]])
        self._sound.copy_(torch.where(live, torch.stack(embeds, 1).sum(1), self._sound))
        return torch.stack(codes, 1)

    def _predict(self, x: Tensor, place: int) -> Tensor:
        return self._predictor.step(x, self._cursors.rows, self._places[place], self._places[place])

    def _first_code(self, hidden: Tensor, live: Tensor) -> Tensor:
        logits, penalty = F.linear(hidden, self._voice.heads[0]).float(), self._config.repetition_penalty
        logits = torch.where(self._used, torch.where(logits < 0, logits * penalty, logits / penalty), logits)
        logits = logits.masked_fill(self._barred, -torch.inf)
        code = self._choose(logits if self._greedy else logits / self._config.temperature, 0, top_p=1.0)
        self._used.scatter_(1, code[:, None], self._used.gather(1, code[:, None]) | live)
        return code

    def _choose(self, logits: Tensor, group: int, top_p: float) -> Tensor:
        return logits.argmax(1) if self._greedy else draw(logits, self._waits[:, group], top_p)


def draw(logits: Tensor, waits: Tensor, top_p: float) -> Tensor:
    """A code for each row: the largest probability over an exponential wait is a fair draw."""
    scores, codes = logits.topk(min(TOP_K, logits.shape[1]))
    chances = scores.softmax(1)
    if top_p < 1:
        chances = torch.where(chances.cumsum(1) - chances < top_p, chances, 0)
    winners = (chances / waits.gather(1, codes).clamp_min(1e-20)).argmax(1, keepdim=True)
    return codes.gather(1, winners)[:, 0]
