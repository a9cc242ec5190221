"""The manual's pages, and the examples and links in them."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [
    str(path.relative_to(ROOT))
    for pattern in ("README.md", "CHANGELOG.md", "docs/*.md", "plugins/*/README.md")
    for path in sorted(ROOT.glob(pattern))
]

_BLOCK = re.compile(r"(?:(?:Write|Replace) `(\S+)`:\n\n)?^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
_FILE_COMMENT = re.compile(r"# ([\w/-]+\.(?:py|toml))\n")


@dataclass(frozen=True)
class Example:
    """A block of code, or one command of a shell block."""

    page: str
    language: str
    code: str
    #: The file to save it in, named by "Write `name`:" before the block or by "# name" as its first line.
    file: str = ""
    #: What a `console` block shows under the command: all of its standard output, or nothing of it.
    shown: str = ""
    #: The whole block that a command stands in.
    block: str = ""


def text_of(page):
    return (ROOT / page).read_text("utf-8")


def examples(page):
    found = []
    for file, language, code in _BLOCK.findall(text_of(page)):
        joined = code.replace("\\\n", " ")
        if language == "sh":
            lines = [re.sub(r"(^|\s+)# .*", "", line) for line in joined.splitlines()]
            found += [Example(page, "sh", line, block=code) for line in lines if line]
        elif language == "console":
            commands = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", joined, re.MULTILINE)
            assert commands, f"{page} has a console block with no '$ command'"
            found += [Example(page, "sh", line, shown=shown, block=code) for line, shown in commands]
        elif named := _FILE_COMMENT.match(code):
            found.append(Example(page, language, code[named.end() :], named[1]))
        else:
            found.append(Example(page, language, code, file))
    return found


def prose(page):
    return _BLOCK.sub("", text_of(page))


def links(page):
    """The targets within the repository, each as a path and an anchor."""
    folder = (ROOT / page).parent
    found = re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", prose(page))
    return [((folder / path).resolve() if path else (ROOT / page).resolve(), name) for path, name in found]


def anchors(path):
    """As GitHub makes them from the headings. A repeated one gets a number."""
    found = []
    for heading in re.findall(r"^#+ (.*)", prose(path), re.MULTILINE):
        name = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        found.append(next(one for n in range(99) if (one := f"{name}-{n}" if n else name) not in found))
    return found
