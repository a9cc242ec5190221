"""Questions about a folder of notes: vectors find some passages, and a reranker picks the best of them."""

import re
from collections.abc import Iterator
from typing import Annotated, NamedTuple

import msr_framework as msr

Passage = Annotated[dict, msr.Kind("data")]


class Found(NamedTuple):
    text: str
    passage: Passage


@msr.stage(pure=True)
def question(prompt: str = "", talk: msr.Messages = ()) -> str:
    if prompt or not talk or talk[-1]["role"] != "user":
        return prompt
    said = talk[-1]["content"]
    return said if isinstance(said, str) else "\n".join(part["text"] for part in said)


@msr.stage(pure=True)
class Search:
    """It reads the folder for each question, and embeds only the paragraphs that are new."""

    def __init__(self, ctx: msr.StageContext) -> None:
        self.folder, self.vectors = ctx.fetch("*.md"), {}

    def __call__(self, question: str, *, embed: msr.Callee, count: int = 20) -> Iterator[Found]:
        if not question.strip():
            return
        passages = list(self.passages())
        texts = {passage["text"] for passage in passages}
        runs = {
            text: embed(text=text, options={"prompt": "document"}) for text in texts - self.vectors.keys()
        }
        for text, run in runs.items():
            self.vectors[text] = run.result().embedding[0]
        self.vectors = {text: self.vectors[text] for text in texts}
        wanted = embed(text=question, options={"prompt": "query"}).result().embedding[0]
        passages.sort(key=lambda passage: -float(self.vectors[passage["text"]] @ wanted))
        for passage in passages[:count]:
            yield Found(passage["text"], passage)

    def passages(self) -> Iterator[dict]:
        for file in sorted(self.folder.rglob("*.md")):
            data = file.read_bytes()
            note = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
            line = 1
            for part in re.split(r"(\n\s*\n)", "\n".join(note.splitlines())):
                if text := part.strip():
                    start = line + part[: part.index(text)].count("\n")
                    yield {"file": file.relative_to(self.folder).as_posix(), "line": start, "text": text}
                line += part.count("\n")


@msr.stage(pure=True)
def best(
    passages: Iterator[Passage], scores: Iterator[float], *, count: int = 3, gap: float = 3
) -> list[dict]:
    """Passages that score far below the first are left out, since they lead a small model astray."""
    scored = [passage | {"score": score} for passage, score in zip(passages, scores, strict=True)]
    scored.sort(key=lambda passage: -passage["score"])
    return [passage for passage in scored[:count] if passage["score"] > scored[0]["score"] - gap]


@msr.stage(pure=True)
def ask(sources: list[dict], prompt: str = "", talk: msr.Messages = ()) -> msr.Messages:
    messages = [*talk, {"role": "user", "content": prompt}] if prompt else list(talk)
    if sources:
        notes = "\n\n".join(source["text"] for source in reversed(sources))
        messages[-1]["content"] = f"{notes}\n\nAnswer from the notes above. {question(prompt, talk)}"
    return messages
