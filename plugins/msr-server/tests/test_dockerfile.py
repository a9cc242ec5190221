"""What can be checked without building the image."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
DOCKERFILE = (ROOT / "Dockerfile").read_text()


def words(instruction):
    return json.loads(re.search(rf"^{instruction} [^[]*(.*)", DOCKERFILE, re.MULTILINE)[1])


def test_the_image_has_each_of_our_packages_that_its_plugins_need():
    """pip would look for a missing one in a registry."""
    plugins = {f"msr-{name}" for name in re.search(r'ARG PLUGINS="(.*)"', DOCKERFILE)[1].split()}
    for plugin in plugins:
        project = tomllib.loads((ROOT / "plugins" / plugin / "pyproject.toml").read_text())["project"]
        assert set(re.findall(r"msr-[\w-]+", " ".join(project["dependencies"]))) <= {
            "msr-framework",
            *plugins,
        }


def test_the_entry_point_serves_and_the_health_check_follows_a_stuck_stage(toys, eventually):
    program, *arguments = words("ENTRYPOINT")
    own = [toys / "plain.toml", "--host=127.0.0.1", "--port=0", "--api-key=k", "--stuck-after=1"]
    command = [Path(sys.executable).with_name(program), *arguments, *own]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = next(line for line in process.stderr if "Serving" in line).rpartition(":")[2].strip()
            check = [sys.executable, *(word.replace("8000", port) for word in words("HEALTHCHECK")[1:])]
            assert subprocess.call(check) == 0
            body = json.dumps({"model": "plain", "messages": [{"role": "user", "content": "hang"}]})
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", int(port))) as connection:
                connection.request("POST", "/v1/chat/completions", body, {"Authorization": "Bearer k"})
                eventually(lambda: subprocess.call(check) == 1, 60)
        finally:
            process.kill()
