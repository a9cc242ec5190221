"""Which of the manual's examples are not run as they stand, and why. Every other example is run.

An entry is a page (None for any) and a text in the example. An entry that matches nothing fails a test.
"""

#: These are not run. A test still checks each one's syntax, flags, make target or packages.
NOT_RUN = {
    (None, "msr talk"): "needs a microphone; msr-live's tests run it on a simulated one",
    (None, "msr wyoming"): "waits for a Wyoming client; tests/large runs it with one",
    (None, "pip install . "): "would change this environment",
    ("README.md", "$REPO"): "would change this environment",
    ("README.md", ". .venv/bin/activate"): "is for the reader's own shell",
    (None, "make demo"): "installs an environment; a test of its own runs the target's command",
    (None, "make test"): "runs these tests",
    (None, "msr run qwen3-omni"): "needs a GPU and 70 GB of weights",
    (None, "msr run text-to-video"): "needs a GPU and tens of GB of weights",
    (None, "msr run kokoro.toml"): "mirrors of the hub may lack the voices; tests/large speaks with one",
    (None, "msr run meeting"): "mirrors of the hub may lack its model; tests/large runs it on a copy",
    (None, ".gguf"): "names a file of the reader's own",
    (None, "docker build "): "needs a container engine",
    (None, "docker run "): "needs a container engine",
    (None, "--replicas"): "starts Ray; msr-ray's tests run the same command on a toy topology",
    (None, "RAY_ADDRESS="): "needs a Ray cluster; tests/large serves voice-chat's lanes on two nodes",
    ("docs/serving.md", '{"status": "failed"'): "is an answer of the server's",
    ("docs/serving.md", "request id=job-7"): "is a line of the server's log",
    ("docs/realtime.md", "new WebSocket"): "needs a browser",
}

#: These need what a plugin's own tests set up, so they are run there: a file and a test in it.
RUN_ELSEWHERE = {
    ("docs/architectures.md", "msr_llm"): (
        "plugins/msr-llm/tests/test_architectures.py::test_the_manuals_package_runs_in_the_kernels"
    ),
    (None, "Shout"): (
        "plugins/msr-server/tests/test_access.py"
        "::test_the_manuals_extension_adds_a_route_that_has_an_option_a_key_and_models"
    ),
    (None, "import_path: msr_ray:app"): (
        "plugins/msr-ray/tests/test_config.py::test_the_manuals_serve_config_is_valid_and_a_misspelt_argument_is_not"
    ),
}

#: Smaller models take the place of these, in the examples and in the shipped topologies.
STAND_INS = {
    "whisper-base": "whisper-tiny",
    "whisper-small": "whisper-tiny",
    "SmolLM2-360M": "SmolLM2-135M",
    "SmolLM2-1.7B": "SmolLM2-135M",
    "path/to/model": "hf:HuggingFaceTB/SmolLM2-135M-Instruct",
}

#: Pages that load models or start servers many times. `make large` runs them, and `make test` the others.
SLOW_PAGES = [
    "docs/command.md",
    "docs/examples.md",
    "docs/realtime.md",
    "docs/serving.md",
    "docs/vision.md",
    "docs/weights.md",
    "plugins/msr-agent/README.md",
    "plugins/msr-kokoro/README.md",
    "plugins/msr-llm/README.md",
    "plugins/msr-parakeet/README.md",
    "plugins/msr-server/README.md",
    "plugins/msr-transformers/README.md",
    "plugins/msr-whisper/README.md",
]


def matches(entry, example):
    page, text = entry
    return page in (None, example.page) and text in example.code


def is_run(example):
    return not any(matches(entry, example) for entry in NOT_RUN | RUN_ELSEWHERE)
