"""Files that extend others, name code and name artifacts, and the mistakes in branches."""

import sys
import textwrap
from pathlib import Path

import pytest

import msr_framework as msr

STEPS = """
    from __future__ import annotations
    import msr_framework as msr

    calls = []

    @msr.stage
    def tag(text: str, hint: str = "", *, label: str = "LABEL", deep: dict[str, int] = {}) -> str:
        calls.append(text)
        return f"{label}({text}{hint})"

    @msr.stage
    def count(text: str) -> str:
        return str(len(calls))

    @msr.stage
    def check(text: str) -> bool:
        return True

    @msr.stage
    def listen(text: str) -> msr.Audio: ...

    @msr.stage
    def read(ctx: msr.StageContext, *, more: dict[str, msr.Artifact] = {}) -> str:
        return " ".join(ctx.fetch(artifact=a).read_text() for a in [None, *more.values()])

    def undecorated(text: str) -> str: ...
"""
BASE = """
    schema_version = 1
    label = "base"
    terminals = { text = "a:text", flag = "guard:flag" }

    [stages.guard]
    runner = "steps.py:check"
    inputs.text = "request:text"

    [stages.a]
    runner = "steps.py:tag"
    artifact = "data"
    inputs.text = { from = "request:text", default = "nothing" }
    inputs.hint = "request:hint"
    config.deep = { x = 1, y = 2 }
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    def write(name, text):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text(textwrap.dedent(text), "utf-8")
        return path

    monkeypatch.setattr(sys, "path", list(sys.path))
    for folder in ("base", "mine"):
        write(f"{folder}/steps.py", STEPS.replace("LABEL", folder))
        write(f"{folder}/data", f"{folder}'s")
    write("base/topology.toml", BASE)
    return write


@pytest.fixture
def child(write):
    return lambda text: write(
        "mine/t.toml", f'schema_version = 1\nextends = "../base"\n{textwrap.dedent(text)}'
    )


def answer(file, overrides=None, **fields):
    with msr.Engine.load(file, overrides=overrides) as engine:
        return engine.generate(outputs="text", **fields).text


def problems(file, overrides=None):
    with pytest.raises(msr.TopologyError) as error:
        msr.MultiStageRuntime.check_loadable(msr.MultiStageConfig.load(file, overrides))
    return error.value.problems


def test_tables_merge_key_by_key_but_an_input_is_replaced_whole(child):
    file = child("""
        remove = ["stages.a.inputs.hint", "terminals.flag", "stages.guard"]
        stages.a.inputs.text = { from = "request:other" }
        stages.a.config.deep.y = 3
    """)
    config = msr.MultiStageConfig.load(file)
    (stage,) = config.stages.values()
    assert (config.label, config.path, dict(config.terminals)) == ("base", file, {"text": "a:text"})
    assert (list(stage.inputs), stage.inputs["text"].default) == (["text"], None)
    assert stage.config == {"deep": {"x": 1, "y": 3}} and answer(config, other="b") == "base(b)"


def test_a_condition_is_replaced_whole_through_a_chain_of_files(child, write):
    child('stages.a.when = { from = "request:mode", equals = "x" }')
    last = write(
        "last.toml", 'schema_version = 1\nextends = "mine/t.toml"\nstages.a.when = { from = "guard:flag" }'
    )
    assert answer(last, text="a") == "base(a)"


def test_a_stage_with_another_runner_starts_without_artifact_and_config(child):
    # The same words, but from another folder.
    config = msr.MultiStageConfig.load(child('stages.a.runner = "steps.py:tag"'))
    assert (config.stages["a"].artifact, config.stages["a"].config, answer(config)) == (
        None,
        {},
        "mine(nothing)",
    )
    config = msr.MultiStageConfig.load(child('stages.a.runner = "../base/steps.py:tag"'))
    assert config.stages["a"].artifact == "data" and config.stages["a"].config


def test_paths_start_at_the_file_that_wrote_them_or_at_the_prompt(write, child, tmp_path, monkeypatch):
    stage = 'stages.a = { runner = "steps.py:read", artifact = "data", config.more.b = "data" }'
    write("base/topology.toml", f'schema_version = 1\nterminals.text = "a:text"\n{stage}')
    file = child('stages.a.config.more.c = "data"')
    assert answer(file) == "base's base's mine's"
    assert (
        answer(file, {"stages.a.artifact": "data", "stages.a.config.more.b": "data"})
        == "mine's mine's mine's"
    )
    monkeypatch.chdir(write("work/data", "work's").parent)
    assert answer(file, msr.parse_overrides(["stages.a.config.more.c=data"])) == "base's base's work's"
    with pytest.raises(msr.LoadError, match=r"stage 'a': its config.more.c .*mine/gone does not exist"):
        answer(file, {"stages.a.config.more.c": "gone"})
    assert (
        "stages.a.config.more.c: 'hf:x' is not hf:owner"
        in problems(file, {"stages.a.config.more.c": "hf:x"})[0]
    )


def test_files_as_windows_saves_them_give_the_same_result(child, tmp_path):
    file = child("")
    for path in (file, tmp_path / "base/topology.toml", tmp_path / "base/steps.py"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert answer(file, text="ü") == "base(ü)"


def test_a_files_stages_share_its_globals_and_the_next_load_sees_an_edit(child, write):
    file = child(
        'terminals.text = "b:text"\nstages.b = { runner = "../base/steps.py:count", inputs.text = "a:text" }'
    )
    assert [answer(file), answer(file)] == ["1", "2"]
    write("base/beside_steps.py", "FACTOR = 10")
    write(
        "base/steps.py",
        STEPS.replace("len(calls)", "len(calls) * FACTOR") + "\n    from beside_steps import FACTOR",
    )
    assert answer(file) == "10"


def test_a_module_that_the_application_has_imported_is_not_run_again(child, write, monkeypatch):
    monkeypatch.syspath_prepend(write("mine/own_steps.py", STEPS).parent)
    import own_steps

    for runner in ("own_steps.py:tag", "own_steps:tag"):
        answer(child(f'stages.a.runner = "{runner}"'), text=runner)
    assert own_steps.calls == ["own_steps.py:tag", "own_steps:tag"]


@pytest.mark.parametrize(
    ("line", "key", "message"),
    [
        ('stages.a.when = "gaurd:flag"', "stages.a.when", "did you mean 'guard'"),
        ('stages.a.when = "guard:flg"', "stages.a.when", "did you mean 'flag'"),
        ('stages.a.when = "guard"', "stages.a.when", "is not 'stage:port'"),
        ("stages.a.when = true", "stages.a.when", "got True"),
        ('stages.a.when = ["guard:flag"]', "stages.a.when", "a table with 'from'"),
        ('stages.a.when = { equals = "x" }', "stages.a.when.from", "required"),
        ('stages.guard.unless = "a:text"', "stages.guard.unless", "needs equals"),
        ('stages.a.when = "request:text"', "stages.a.when", "needs equals"),
        ('stages.a.when = { from = "guard:flag", equals = "yes" }', "stages.a.when", "takes no equals"),
        ('stages.a.when = { from = "request:x", equals = [] }', "stages.a.when.equals", "at least one"),
        ('stages.a.when = { from = "request:x", equals = 1 }', "stages.a.when.equals", "expected a string"),
        ('stages.guard.when = "guard:flag"', "stages.guard.when", "cycle: guard -> guard"),
        ('stages.a.inputs.text = ["request:text", "a:text"]', "stages.a.inputs.text", "cycle"),
        ('stages.a.inputs.text = ["request:text", "guard:flag"]', "stages.a.inputs.text", "gives 'flag'"),
        ("stages.a.inputs.text = []", "stages.a.inputs.text", "at least one"),
        ('stages.a.inputs.text = ["request:a", "request:a"]', "stages.a.inputs.text", "more than once"),
        ('stages.a.inputs.text = ["request:a", { value = "" }]', "stages.a.inputs.text", "default = "),
        ("stages.a.inputs.text = { value = 1 }", "stages.a.inputs.text.value", "expected a str"),
        (
            'stages.a.inputs.text = { from = "request:a", default = [] }',
            "stages.a.inputs.text.default",
            "a str",
        ),
        (
            'stages.a.inputs.text = { from = "request:a", value = "" }',
            "stages.a.inputs.text",
            "its 'default'",
        ),
        ('stages.a.inputs.text = { default = "" }', "stages.a.inputs.text", "needs 'from'"),
        ('terminals.text = ["a:text", "guard:flag"]', "terminals.text", "must have one kind"),
        ('terminals.text = ["a:text", "b:text"]', "terminals.text", "unknown stage 'b'"),
        ('remove = ["stages.a.inputs.hnt"]', "remove", "did you mean 'hint'"),
        ('remove = "label"', "remove", "expected an array"),
        ('remove = ["stages.guard.inputs.text"]', "stages.guard.inputs.text", "not wired"),
        ('remov = ["label"]', "remov", "did you mean 'remove'"),
        ('stages.a.runner = "step.py:tag"', "stages.a.runner", "there is no file"),
        ('stages.a.runner = "steps.py:tga"', "stages.a.runner", "did you mean 'tag'"),
        ('stages.a.runner = "steps.py:undecorated"', "stages.a.runner", "put @msr.stage above it"),
        ('stages.a.runner = "no_such.module:tag"', "stages.a.runner", "No module named 'no_such'"),
    ],
)
def test_a_mistake_is_reported_with_its_file_and_key(child, line, key, message):
    file = child(line)
    (problem,) = problems(file)
    assert problem.startswith(f"{file}: {key}: ") and message in problem


def test_a_bases_mistake_names_the_base(child, write):
    file, base = child("stages.a.max_batch = 2"), write("base/topology.toml", BASE + "    config.label = 1")
    (problem,) = problems(file)
    assert Path(problem.partition(": ")[0]).samefile(base) and problem.endswith(f"(inherited by {file})")
    write("base/topology.toml", BASE.replace("schema_version = 1", "schema_version = 2"))
    assert "topology.toml: schema_version: this release" in problems(file)[0]


def test_code_that_fails_is_reported_with_its_line(child, write):
    write("base/steps.py", "import msr_framework as msr\n\n@msr.stage\ndef tag(text) -> str: ...")
    assert "importing steps.py failed at line 3: TypeError" in problems(child(""))[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('extends = "t.toml"', "extends: the files form a loop"),
        ('extends = "u.toml"', "u.toml: extends: the files form a loop"),
        ('extends = "voice-chta"', "extends: no installed plugin ships.*did you mean 'voice-chat'"),
        ('extends = "gone.toml"', "t.toml: extends: .*gone.toml: No such file"),
        ("extends = 1", "extends: expected a string"),
        ('remove = ["label"]', "remove: there is no base"),
    ],
)
def test_a_wrong_extends_is_explained(write, text, message):
    write("u.toml", 'schema_version = 1\nextends = "t.toml"')
    with pytest.raises(msr.TopologyError, match=message):
        msr.MultiStageConfig.load(write("t.toml", f"schema_version = 1\n{text}"))


def test_overrides_reach_into_short_forms_but_cannot_extend(child):
    file = child('stages.a.when = "request:mode"\nstages.a.inputs.hint = ["request:b", "request:c"]')
    assert (
        answer(file, {"stages.a.when.equals": "x", "stages.a.inputs.hint.default": "!"}, mode="x")
        == "base(nothing!)"
    )
    assert "only a file can set" in problems(file, {"extends": "chat"})[0]


def test_a_file_written_as_a_plugins_runner_gets_the_right_form(write):
    write("steps.py", STEPS)
    (problem,) = problems(write("a.toml", BASE.replace("steps.py:tag", "steps.tag")))
    assert problem.endswith("is written 'steps.py:tag'")


def test_two_folders_neighbours_of_one_name_are_never_mixed_up(write):
    steps = """
        import msr_framework as msr

        @msr.stage
        def word() -> str:
            import same_named_helper
            return same_named_helper.WORD
    """
    topology = 'schema_version = 1\nterminals.text = "a:text"\nstages.a.runner = "steps.py:word"'
    for name in ("one", "two"):
        write(f"{name}/steps.py", steps)
        write(f"{name}/same_named_helper.py", f"WORD = '{name}'")
    with msr.Engine.load(write("one/topology.toml", topology)) as engine:
        (problem,) = problems(write("two/topology.toml", topology))
        assert engine.generate().text == "one"
    assert "imports 'same_named_helper'" in problem and "rename one" in problem
