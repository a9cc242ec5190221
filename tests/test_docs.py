"""What can be checked in the manual with no model: links, lists, and the examples that are not run."""

import importlib.util
import re
import shlex
import subprocess
import tomllib

import pytest
from manual import exempt, pages

import msr_framework as msr
from msr_framework._cli import main

EXAMPLES = [example for page in pages.PAGES for example in pages.examples(page)]
COMMANDS = [example for example in EXAMPLES if example.language == "sh"]


def test_every_link_leads_to_a_file_and_a_heading():
    links = [(page, path, anchor) for page in pages.PAGES for path, anchor in pages.links(page)]
    assert links and [link for link in links if not link[1].exists()] == []
    assert [
        (page, path, name) for page, path, name in links if name and name not in pages.anchors(path)
    ] == []


def test_the_readme_lists_every_page_and_plugin():
    linked = {path for path, _ in pages.links("README.md")}
    assert [page for page in pages.PAGES[1:] if (pages.ROOT / page).resolve() not in linked] == []


def test_every_public_name_is_in_the_manual():
    manual = "".join(pages.text_of(page) for page in pages.PAGES if page.startswith("docs/"))
    assert [name for name in msr.__all__ if not re.search(rf"\b{name}\b", manual)] == []


def test_every_exemption_is_in_use():
    entries = exempt.NOT_RUN | exempt.RUN_ELSEWHERE
    assert [entry for entry in entries if not any(exempt.matches(entry, one) for one in EXAMPLES)] == []
    for file, name in (test.split("::") for test in exempt.RUN_ELSEWHERE.values()):
        assert f"def {name}(" in pages.text_of(file)


def test_python_and_toml_are_well_formed_also_where_they_are_not_run():
    for example in EXAMPLES:
        if example.language == "python":
            compile(example.code, example.page, "exec")
        elif example.language == "toml":
            assert tomllib.loads(example.code), example.page


def test_every_verb_and_flag_exists(capsys):
    used = {}
    for example in COMMANDS:
        for verb, rest in re.findall(r"(?:^|\| |=\S+ )msr ([a-z][\w-]*)([^|]*)", example.code):
            used.setdefault(verb, set()).update(word for word in shlex.split(rest) if word.startswith("--"))
    assert "--prompt" in used["run"]
    if not importlib.util.find_spec("msr_ray"):
        used["serve"].remove("--replicas")
    for verb, flags in used.items():
        try:
            status = main([verb, "--help"])
        except SystemExit as stop:
            status = stop.code
        assert not status, verb
        assert flags - set(re.findall(r"--[\w-]+", capsys.readouterr().out)) == set(), verb


def test_every_make_target_exists():
    named = {
        name
        for page in pages.PAGES
        for name in re.findall(r"(?m)(?:^|`)make (\w+)(?:`|$|  )", pages.text_of(page))
    }
    assert "demo" in named and named - set(re.findall(r"(?m)^(\w+):", pages.text_of("Makefile"))) == set()


@pytest.mark.parametrize(
    "example",
    [example for example in COMMANDS if re.match(r"pip install .*plugins/", example.code)],
    ids=lambda example: example.page,
)
def test_an_install_command_names_all_of_our_packages_that_it_needs(example):
    """Ours are on no index, so pip cannot find one that is left out."""
    echo = example.code.replace("pip install", "REPO=.; echo")
    words = subprocess.check_output(["bash", "-c", echo], text=True).split()
    folders = [pages.ROOT / word.removeprefix(".#subdirectory=") for word in words]
    projects = [
        tomllib.loads((folder / "pyproject.toml").read_text("utf-8"))["project"] for folder in folders
    ]
    needed = {re.match(r"[\w-]+", line)[0] for project in projects for line in project["dependencies"]}
    for topology in re.findall(r"msr (?:run|serve) ([\w-]+)\s", example.block):
        needed.update(tomllib.loads(msr.find_topology(topology).read_text("utf-8"))["requires"])
    assert {name for name in needed if name.startswith("msr-")} - {
        project["name"] for project in projects
    } == set()
