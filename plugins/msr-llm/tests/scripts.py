"""A chat with no engine: a template, a tokenizer, and a model that writes a given text or draws at random."""

import json
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from msr_llm._chat.questions import Questions
from msr_llm._chat.reader import Reader
from msr_llm._config import Config
from msr_llm._loading.vocabulary import Vocabulary

HI = [{"role": "user", "content": "Hi"}]


def bytes_and(special=(), plain=(), joined=()):
    """A token for each byte and each tag. Those of `joined` are ordinary, but it never chooses them."""
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = [*sorted(as_bytes.alphabet()), *(as_bytes.pre_tokenize_str(it)[0][0] for it in joined)]
    tokenizer = Tokenizer(models.BPE({it: n for n, it in enumerate(dict.fromkeys(words))}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = as_bytes, decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(it, normalized=False) for it in special])
    tokenizer.add_tokens([AddedToken(it, normalized=False) for it in plain])
    return tokenizer


def tool(name, parameters, **more):
    function = {"name": name, "description": "Does it.", "parameters": parameters, **more}
    return {"type": "function", "function": function}


class Chat:
    def __init__(self, template, tokenizer, ends, family=None, image=None, **config):
        """`ends` are the tokens that end a reply."""
        self.tokenizer, self.ends = tokenizer, [tokenizer.token_to_id(it) for it in ends]
        image = image and tokenizer.token_to_id(image)
        model = SimpleNamespace(
            folder=Path(),
            family=family,
            image_token=image,
            image_mark=image,
            eos=frozenset(self.ends),
            vocab=tokenizer.get_vocab_size(),
            width=64,
            max_seq=32768,
            generation={},
        )
        vocabulary = Vocabulary(tokenizer, template, {"bos_token": "<s>", "eos_token": ends[0]})
        with mock.patch("msr_llm._chat.prompt.read_vocabulary", lambda _: vocabulary):
            self.questions = Questions(model, Config(**config), 1)

    def ask(self, messages=HI, tools=None, spoken=False, **sampling):
        return self.questions.ask({"messages": messages, "tools": tools, "sampling": sampling}, spoken)

    def prompt(self, *given, **more):
        return self.tokenizer.decode(self.ask(*given, **more).prompt, skip_special_tokens=False)

    def tokens(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def play(self, script, *given, limit=10_000, **more):
        """The model writes the script, as text or tokens, and then ends. It fails if a token is barred."""
        tokens = [*(self.tokens(script) if isinstance(script, str) else script), self.ends[0]]

        def choose(count, allowed):
            assert allowed is None or allowed[tokens[count]], (
                f"the last token is barred: {self.tokenizer.decode(tokens[: count + 1], False)!r}"
            )
            return tokens[count]

        return self._reply(self.ask(*given, **more), choose, limit)

    def draw(self, rng, *given, **more):
        """The model draws among the allowed tokens, and leans to signs so that it comes to an end."""
        spellings = map(self.tokenizer.id_to_token, range(self.tokenizer.get_vocab_size()))
        weights = np.array([1 if re.fullmatch(r"\w+", it or "") else 5 for it in spellings], float)

        def choose(_, allowed):
            (among,) = np.nonzero(allowed[: len(weights)])
            return int(among[rng.choices(range(len(among)), weights[among].tolist())[0]])

        return self._reply(self.ask(*given, **more), choose, 3000)

    def _reply(self, question, choose, limit):
        reader, chunks = Reader(self.tokenizer, question.rules, limit), []
        while reader.stop_reason is None:
            mask = reader.allowed() if reader.constrained else None
            allowed = None if mask is None else np.unpackbits(mask.view(np.uint8), bitorder="little")
            chunks += reader.take(choose(reader.count, allowed))
        text, reasoning, calls = (
            [chunk for its, chunk in chunks if its == port] for port in ("text", "reasoning", "tool_calls")
        )
        functions = [call["function"] for chunk in calls for call in chunk]
        return SimpleNamespace(
            text="".join(text),
            reasoning="".join(reasoning),
            calls=[(it["name"], json.loads(it["arguments"])) for it in functions],
            chunks=chunks,
            reader=reader,
        )
