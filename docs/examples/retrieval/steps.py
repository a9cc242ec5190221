"""Retrieval: the passages of a folder of notes that best fit a question are put before it."""

import re
import sqlite3

import msr_framework as msr


@msr.stage(pure=True)
class Notes:
    def __init__(self, ctx: msr.StageContext, *, passages: int = 3) -> None:
        self.passages = passages
        self.index = sqlite3.connect(":memory:")
        self.index.execute("CREATE VIRTUAL TABLE notes USING fts5(passage, tokenize=porter)")
        for file in sorted(ctx.fetch("*.md").rglob("*.md")):
            paragraphs = re.split(r"\n\s*\n", file.read_text("utf-8-sig").strip())
            self.index.executemany("INSERT INTO notes VALUES (?)", [(text,) for text in paragraphs])

    def __call__(self, prompt: str = "", talk: msr.Messages = ()) -> msr.Messages:
        messages = [*talk, {"role": "user", "content": prompt}] if prompt else list(talk)
        if not messages or messages[-1]["role"] != "user":
            return messages
        question = messages[-1]["content"]
        if not isinstance(question, str):
            question = "\n".join(part["text"] for part in question)
        if found := self.search(question):
            question = "\n\n".join([*found, f"Answer from the notes above. {question}"])
        return [*messages[:-1], {"role": "user", "content": question}]

    def search(self, question: str) -> list[str]:
        # Each word is quoted, so that none is taken for the search's own syntax.
        words = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", question)) or '""'
        query = "SELECT passage FROM notes WHERE notes MATCH ? ORDER BY rank LIMIT ?"
        return [passage for (passage,) in self.index.execute(query, (words, self.passages))]

    def close(self) -> None:
        self.index.close()
