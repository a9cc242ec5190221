PYTHON ?= python3
# Installed first, so that pip keeps it. For another build: make install TORCH="torch --index-url ..."
TORCH ?= torch==2.13.0

BIN := .venv/bin
# Ray is large, and only replicas and lanes on Ray need it.
PLUGINS := $(filter-out plugins/msr-ray,$(wildcard plugins/msr-*))
PACKAGES := msr_framework $(subst -,_,$(notdir $(wildcard plugins/msr-*)))
BENCHMARKS := llm_cpu llm_gguf llm_turns llm_runs llm_plugin llm_transformers llm_schema llm_draft llm_quality accelerated embed transcribe parakeet who_spoke piper_cpu voice_chat agent live manners plot executor lanes ray_lanes server_load crowd soak
SHAPES := qwen3.5-0.8b qwen3-30b-a3b gemma-4-e2b gpt-oss-20b

# Tests and benchmarks call these libraries directly too, not only through MSR.
export HF_HUB_DISABLE_TELEMETRY := 1
export ORT_DISABLE_TELEMETRY := 1

.PHONY: install demo quick test lint large clients conflict oldest bench dist
install: .venv/.installed

demo: install
	$(BIN)/msr run voice-chat --audio docs/examples/question.ogg --out-audio reply.wav

quick: .venv/.test
	$(BIN)/python -m pytest -m "not slow" -n auto

# A file stays with one worker, so that its models load once. Each worker may hold several gigabytes.
test: .venv/.test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy $(addprefix -p ,$(PACKAGES))

# Too large or too slow for CI.
large: .venv/.test .venv/.bench
	$(BIN)/python -m pytest -s tests/large

# The clients have an environment of their own, since they pin other versions than MSR's.
clients: install .venv-clients/.installed
	MSR=$(abspath $(BIN)/msr) .venv-clients/bin/python -m pytest --confcutdir tests/clients tests/clients

# One topology whose two stages need different versions of transformers, each in its own environment.
conflict: .venv/.test .venv-conflict/.installed
	$(BIN)/python -m pytest tests/conflict

# The tests, with each dependency at the minimum that the packages declare.
oldest: .venv-oldest/.installed
	.venv-oldest/bin/python -m pytest --ignore plugins/msr-ray --ignore plugins/msr-qwen-omni

bench: .venv/.test .venv/.bench
	set -e; for name in $(BENCHMARKS); do $(BIN)/python tests/benchmarks/$$name.py; done
	$(BIN)/python tests/benchmarks/llm_gguf.py --model gemma-3-1b
	set -e; for shape in $(SHAPES); do $(BIN)/python tests/benchmarks/llm_gguf.py --model $$shape --work one eight prompt; done

dist: .venv/.test
	set -e; for folder in . plugins/msr-*; do $(BIN)/python -m build --outdir dist $$folder; done

.venv/.installed: pyproject.toml $(wildcard plugins/*/pyproject.toml plugins/*/csrc/*)
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("MSR needs Python 3.11 or later: set PYTHON=")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install $(TORCH)
	$(BIN)/python -m pip install -e . $(addprefix -e ,$(PLUGINS))
	touch $@

.venv/.test: .venv/.installed
	$(BIN)/python -m pip install --group test --group lint -e plugins/msr-ray
	touch $@

.venv-clients/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-clients
	.venv-clients/bin/python -m pip install --quiet "pip>=25.1"
	.venv-clients/bin/python -m pip install --group clients
	touch $@

.venv-conflict/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-conflict
	.venv-conflict/bin/python -m pip install --quiet "pip>=25.1"
	.venv-conflict/bin/python -m pip install $(TORCH)
	.venv-conflict/bin/python -m pip install --group conflict -e .
	touch $@

.venv-oldest/.installed: pyproject.toml $(wildcard plugins/*/pyproject.toml plugins/*/csrc/*)
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet "pip>=25.1"
	.venv-oldest/bin/python -m pip install $(TORCH)
	.venv-oldest/bin/python tests/oldest.py > .venv-oldest/minimums.txt
	.venv-oldest/bin/python -m pip install -c .venv-oldest/minimums.txt --group test -e . \
		$(addprefix -e ,$(filter-out plugins/msr-qwen-omni,$(PLUGINS)))
	# It needs a newer transformers to run, but the manual's tests check its topology.
	.venv-oldest/bin/python -m pip install --no-deps -e plugins/msr-qwen-omni
	touch $@

.venv/.bench: .venv/.installed
	$(BIN)/python -m pip install --group bench --no-binary llama-cpp-python
	touch $@
