"""The manual's examples run. tests/manual/exempt.py lists those that cannot."""

import re

import pytest
from manual import exempt, pages, reader

import msr_framework as msr

pytestmark = pytest.mark.slow

QUICK_PAGES = [page for page in pages.PAGES if page not in exempt.SLOW_PAGES and reader.to_run(page)]


@pytest.mark.parametrize("page", QUICK_PAGES)
def test_a_pages_examples_run(page, tmp_path):
    reader.follow(reader.to_run(page), tmp_path)


def test_the_command_of_make_demo_answers_aloud(tmp_path):
    line = re.search(r"^demo:.*\n\t\$\(BIN\)/(.*)", pages.text_of("Makefile"), re.MULTILINE)[1]
    assert "Paris" in reader.follow([pages.Example("Makefile", "sh", line)], tmp_path)[0]
    assert msr.Audio.load(tmp_path / "reply.wav").duration > 1


@pytest.mark.parametrize(
    ("example", "error"),
    [
        (pages.Example("page", "python", "import msr_framework as msr\nmsr.Motor"), AttributeError),
        (pages.Example("page", "toml", "schema_version = 1\nstage = 1"), msr.TopologyError),
        (pages.Example("page", "sh", "false | true"), AssertionError),
        (pages.Example("page", "sh", "echo one", shown="two\n"), AssertionError),
        (pages.Example("page", "sh", "echo one two", shown="one\n"), AssertionError),
        (pages.Example("page", "sh", "echo one; echo two", shown="one\n"), AssertionError),
        (pages.Example("page", "ruby", "puts 1"), pytest.fail.Exception),
    ],
)
def test_a_wrong_example_or_one_in_a_new_language_is_noticed(example, error, tmp_path):
    with pytest.raises(error):
        reader.follow([example], tmp_path)
