"""Outside clients against a real `msr serve`. Run by `make clients`, which names the executable in $MSR.

This environment holds the clients and not MSR, so nothing here imports MSR.
"""

import contextlib
import os
import re
import subprocess
import sys
import time

import pytest

# Before any client is imported, since they read these as they load.
# With none of its variables, LiveKit Agents uses no hosted model and exports nothing.
_THEIRS = ("OPENAI_", "LANGSMITH_", "LANGCHAIN_", "LITELLM_", "LIVEKIT_", "PIPECAT_", "OTEL_")
for name in [name for name in os.environ if name.startswith(_THEIRS)]:
    del os.environ[name]
os.environ |= {
    # LiteLLM would fetch its price list and tokenizers, and read a .env file.
    "LITELLM_OFFLINE_MODE": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "LITELLM_MODE": "PRODUCTION",
    "LANGSMITH_TRACING": "false",
    # The Agents SDK would send every run to OpenAI.
    "OPENAI_AGENTS_DISABLE_TRACING": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "no_proxy": "127.0.0.1",
}

#: Long enough for a first run to download its models.
START_SECONDS = 480
_outside = []


def _stay_on_loopback(event, arguments):
    """A later release of a client may reach out in a way that the variables above do not stop."""
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host is not None and os.fsdecode(host) not in ("127.0.0.1", "::1", "localhost"):
        _outside.append(host)
        raise OSError(f"these tests use only loopback, not {host!r}")


sys.addaudithook(_stay_on_loopback)


@pytest.fixture(autouse=True)
def only_loopback():
    # Clients swallow the errors of their background requests.
    yield
    assert not _outside, "a client tried to reach another host"


@contextlib.contextmanager
def _serving(arguments, log):
    command = [os.environ["MSR"], "serve", *arguments, "--host", "127.0.0.1", "--port", "0"]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            deadline = time.monotonic() + START_SECONDS
            while not (found := re.search(r"Serving .* at (http://\S+)\n", log.read_text())):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
            yield f"{found[1]}/v1"
        finally:
            process.terminate()


@pytest.fixture(scope="session")
def serve(tmp_path_factory):
    """`serve(*arguments)` gives the base URL of `msr serve` with those arguments, which all tests share."""
    urls = {}
    with contextlib.ExitStack() as stack:

        def start(*arguments):
            if arguments not in urls:
                log = tmp_path_factory.mktemp("serve") / "log"
                urls[arguments] = stack.enter_context(_serving(arguments, log))
            return urls[arguments]

        yield start
