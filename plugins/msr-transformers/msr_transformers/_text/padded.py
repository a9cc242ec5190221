"""Any other encoder, through transformers, with each batch padded to its longest text."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from msr_transformers._text.packed import Head
from msr_transformers._text.tokens import Tokens


class Padded:
    """It is called as `Packed` is, and gives the same."""

    def __init__(self, model: Any, head: Head) -> None:
        self._model, self._head = model, head
        config = model.config.get_text_config()
        self.words: int = config.vocab_size
        self.positions = positions_of(model)
        #: None if it has no padding. A decoder that classifies needs that to find each text's last token.
        self.padding: int | None = getattr(config, "pad_token_id", None)
        self._end = config.eos_token_id if head == "text" and config.is_encoder_decoder else None
        if head == "states" and model.config.is_encoder_decoder:
            self._model = model.get_encoder()
        self._options = {"use_cache": False} if getattr(config, "use_cache", False) else {}

    def shape_of(self, tokens: Tokens) -> int:
        """BART classifies by the last end token, and fails a batch unless its texts have equally many."""
        return 0 if self._end is None else tokens.ids.count(self._end)

    def __call__(self, batch: Sequence[Tokens]) -> Tensor:
        def stacked(rows: list[Any], padding: int = 0) -> Tensor:
            return pad_sequence(list(map(torch.tensor, rows)), True, padding).to(self._model.device)

        inputs = {
            "input_ids": stacked([tokens.ids for tokens in batch], self.padding or 0),
            "attention_mask": stacked([[1] * len(tokens.ids) for tokens in batch]),
        }
        if batch[0].types is not None:
            inputs["token_type_ids"] = stacked([tokens.types for tokens in batch])
        outputs = self._model(**inputs, **self._options, return_dict=True)
        rows: Tensor = outputs.last_hidden_state if self._head == "states" else outputs.logits
        return (rows if self._head == "text" else rows[inputs["attention_mask"].bool()]).float()


def positions_of(model: Any) -> int | None:
    """How many tokens it has positions for. Some count theirs from the id after the padding's."""
    for name, table in model.named_modules():
        if name.endswith(".position_embeddings") and isinstance(table, nn.Embedding) and table.padding_idx:
            return table.num_embeddings - table.padding_idx - 1
    stated = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return stated if isinstance(stated, int) and stated > 0 else None
