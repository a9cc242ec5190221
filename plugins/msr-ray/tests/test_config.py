import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

import msr_framework as msr

msr_ray = pytest.importorskip("msr_ray")
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")
MANUAL = Path(__file__).parents[3] / "docs" / "serving.md"


@pytest.mark.parametrize(
    ("asked", "total", "replicas", "each"),
    [
        (None, 8, 3, 2),
        (None, 0, 2, 0),
        (None, 2, 3, 0.5),
        (None, 1, 3, 0.3333),
        (0, 0, 2, 0),
        (0.5, 1, 2, 0.5),
    ],
)
def test_replicas_share_a_resource_evenly_unless_told(asked, total, replicas, each):
    assert msr_ray._local.share("GPU", asked, total, replicas) == each


@pytest.mark.parametrize(("asked", "total", "replicas"), [(1, 0, 1), (2, 3, 2), (0.6, 2, 3), (1.5, 8, 2)])
def test_a_share_that_ray_could_never_give_is_an_error_and_not_a_wait(asked, total, replicas):
    with pytest.raises(msr.LoadError, match="GPU"):
        msr_ray._local.share("GPU", asked, total, replicas)


@pytest.mark.parametrize(
    ("options", "cause"), [("--replicas 0", "1 or more"), ("--cpus-per-replica 1", "need --replicas")]
)
def test_a_mistake_in_the_options_gets_a_message_and_status_2(options, cause):
    command = [Path(sys.executable).with_name("msr"), "serve", "chat", *options.split()]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 2 and cause in result.stderr


def test_the_entry_module_does_not_import_ray():
    check = "import sys, msr_ray; print('ray' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "False\n"


@pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")
def test_the_manuals_serve_config_is_valid_and_a_misspelt_argument_is_not():
    import yaml
    from ray.serve.schema import ServeDeploySchema

    text = re.search(r"```yaml\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    [application] = ServeDeploySchema.model_validate(yaml.safe_load(text)).applications
    assert application.import_path == "msr_ray:app"
    assert msr_ray.app(application.args)._bound_deployment.name == application.deployments[0].name
    with pytest.raises(ValueError, match="overides"):
        msr_ray.app({"topologies": ["chat"], "overides": {}})


def test_replicas_that_others_can_reach_do_not_start_without_a_key(monkeypatch):
    from msr_ray._deployment import _Replica

    monkeypatch.delenv("MSR_API_KEY", raising=False)
    monkeypatch.setattr("msr_server.load_engines", lambda *_: {})
    monkeypatch.delattr("msr_ray._local.local_ray")
    local = {"port": 0, "api_key": None, "replicas": 1, "cpus": None, "gpus": None, "on_ready": print}
    with pytest.raises(msr.LoadError, match="no_key"):
        msr_ray.serve_replicas({"topologies": ["chat"]}, host="0.0.0.0", **local)
    arguments = {"topologies": ["chat"], "overrides": {}}
    with pytest.raises(msr.LoadError, match="no_key"):
        _Replica(arguments | {"no_key": False}, local_ray=False, loopback=False)
    _Replica(arguments | {"no_key": True}, local_ray=False, loopback=False).check_health()


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("{ num_gpus = 1, replicas = 2 }", None),
        ("{ replicas = 0 }", "lanes.main.ray.replicas"),
        ("{ num_gpus = nan }", "lanes.main.ray.num_gpus"),
        ("{ resources.disk = -1 }", "lanes.main.ray.resources"),
        ("{ gpus = 1 }", "num_gpus"),
    ],
)
def test_a_lanes_table_is_checked_without_starting_ray(table, cause):
    topology = Path(__file__).with_name("lane") / "whoami.toml"
    check = (
        "import sys; from msr_framework._cli import main\ntry: main()\nfinally: print('ray' in sys.modules)"
    )
    command = [sys.executable, "-c", check, "check", topology, f"--set=lanes.main.ray={table}"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.stdout.endswith("False\n") and (cause in result.stderr if cause else not result.stderr)


@pytest.mark.parametrize("name", ["CPU", "GPU"])
def test_a_lanes_resources_cannot_override_its_cpus_or_gpus(name):
    with pytest.raises(ValueError, match="use num_cpus and num_gpus"):
        msr_ray._place.OnRay(resources={name: 1})
