"""Discovery, and keeping one bad plugin from breaking the rest."""

import shutil

import attrs
import pytest
from toys import DONE, chain, spell, speller

import msr_framework as msr
from msr_framework._cli import main

GOOD = """
    from pathlib import Path
    import attrs

    @attrs.frozen
    class Config:
        times: int = attrs.field(default=2, metadata={"help": "How often [bold]it[/bold] repeats."})

    class Echo(msr.IStage):
        def step(self, seat):
            seat.emit("text", seat.inputs["text"].value * self.ctx.config.times)
            return msr.Step.DONE

    @msr.hookimpl
    def msr_runners():
        inputs, ports = {"text": msr.Input("text")}, {"text": msr.Port("text")}
        return [msr.Runner("NAME.echo", build=Echo, inputs=inputs, ports=ports, config=Config)]

    @msr.hookimpl
    def msr_topologies():
        return {"NAME": Path(__file__).with_name("NAME.toml")}

    def greet(arguments):
        "Say [/hello]."
        print(arguments)
        return 7

    @msr.hookimpl
    def msr_commands():
        return {"NAME-greet": greet}
"""
TOPOLOGY = """
schema_version = 1
terminals.text = "a:text"
stages.a = { runner = "NAME.echo", inputs.text = "request:text" }
"""

BROKEN = {
    "import": ("import no_such_library", "No module named 'no_such_library'"),
    "exit": ("raise SystemExit('bye')", "SystemExit: bye"),
    "misspelt hook": ("@msr.hookimpl\ndef msr_runner(): return []", "did you mean 'msr_runners'"),
    "unmarked hook": ("def msr_runners(): return []", "lacks @msr.hookimpl"),
    "hook argument": ("@msr.hookimpl\ndef msr_runners(extra): return []", "extra"),
    "hook raises": (
        "@msr.hookimpl\ndef msr_topologies(): return 1 / 0",
        "msr_topologies failed: ZeroDivision",
    ),
    "wrong result": ("@msr.hookimpl\ndef msr_runners(): return ['a']", "expected an msr.Runner"),
    "wrong declaration": ("msr.Runner('a', build=print, ports={'text': 'text'})", "as msr.Port(kind)"),
}


@pytest.fixture
def good(install):
    def add(distribution, name):
        site = install(distribution, GOOD.replace("NAME", name))
        (site / f"{name}.toml").write_text(TOPOLOGY.replace("NAME", name))
        return site

    return add


def works(name):
    with msr.Engine.load(name) as engine:
        return engine.generate(text="a").text == "aa"


def test_an_installed_plugin_brings_runners_topologies_and_commands(good, capsys):
    site = good("msr-fine", "fine")
    assert works("fine") and msr.find_topology("fine") == site / "fine.toml"
    assert main(["fine-greet", "--help", "x"]) == 7
    assert capsys.readouterr().out == "['--help', 'x']\n"


def test_uninstalling_a_plugin_removes_what_it_brought_and_nothing_else(good):
    before = {runner.name for runner in msr.StageRegistry.discover()}
    good("msr-stays", "stays")
    shutil.rmtree(good("msr-goes", "goes") / "msr_goes-1.2.dist-info")
    assert {runner.name for runner in msr.StageRegistry.discover()} == before | {"stays.echo"}
    with pytest.raises(msr.TopologyError, match=r"no installed plugin ships a topology 'goes'.*stays"):
        msr.find_topology("goes")


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_plugin_is_listed_with_its_cause_and_breaks_nothing_else(good, install, capsys, fault):
    source, cause = BROKEN[fault]
    good("msr-fine", "fine")
    install("msr-broken", source)
    assert works("fine") and main(["--help"]) == 0
    assert "Say [/hello]." in capsys.readouterr().out
    assert main(["plugins"]) == 0 and cause in capsys.readouterr().out.partition("msr-broken 1.2")[2]
    with pytest.raises(msr.TopologyError, match="plugin msr-broken is broken"):
        msr.Engine.load("fine", overrides={"stages.a.runner": "broken.thing"})


def test_a_name_claimed_twice_breaks_only_what_uses_it(good, capsys):
    site = good("msr-one", "same")
    good("msr-two", "same")
    good("msr-fine", "fine")
    for source in ("same", site / "same.toml"):
        with pytest.raises(msr.TopologyError, match=r"claimed by msr-one.* and msr-two"):
            msr.Engine.load(source)
    assert works("fine") and (main(["same-greet"]), main(["plugins"]), main(["--help"])) == (2, 0, 0)
    assert "'same.echo' is claimed by msr-one and msr-two" in capsys.readouterr().out


def test_a_runner_is_described_with_its_config_keys(good, capsys):
    good("msr-fine", "fine")
    assert main(["plugins", "fine.echo"]) == 0
    out = capsys.readouterr().out
    assert all(
        part in out for part in ("msr-fine", "text, whole", "times  int, default 2", "[bold]it[/bold]")
    )
    assert main(["plugins", "fine.eco"]) == 2 and "did you mean 'fine.echo'" in capsys.readouterr().err


def test_a_registry_refuses_a_second_runner_of_one_name():
    with pytest.raises(ValueError, match="already a runner named 'spell'"):
        msr.StageRegistry([speller(), speller()])


async def asynchronous(seat):
    return DONE


@pytest.mark.parametrize(
    ("runner", "message"),
    [
        (speller(finish=lambda reason, seat: None), r"finish\(reason, seat\) must be finish\(seat, reason\)"),
        (speller(finish=lambda seat: None), r"finish\(seat\) must be"),
        (speller(step=lambda request: spell(request)), r"must be step\(seat\)"),
        (speller(step=asynchronous), "plain method"),
        (attrs.evolve(speller(), build=msr.IStage), "neither step"),
        (attrs.evolve(speller(), build=lambda ctx: None), "must return an msr.IStage"),
    ],
)
def test_a_built_stage_is_held_against_the_hook_specs(runner, message):
    with pytest.raises(msr.LoadError, match=f"stage 'spell'.*{message}"):
        msr.Engine.load(*chain(runner))


def test_a_wrong_signature_names_the_plugin(install):
    site = install("msr-sloppy", GOOD.replace("NAME", "sloppy").replace("step(self, seat)", "step(self, s)"))
    (site / "sloppy.toml").write_text(TOPOLOGY.replace("NAME", "sloppy"))
    with pytest.raises(msr.LoadError, match="of plugin msr-sloppy"):
        msr.Engine.load("sloppy")
