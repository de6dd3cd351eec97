PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# One thread each: torch's threads spin while they wait for a core.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --durations 10

export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: demo test coverage test-real test-gpu test-slow test-image test-clients test-harbor lint fuzz bench bench-chaos constraints

demo: .venv/.demo
	$(BIN)/rolltap demo

# Many of these tests wait for a server or a deadline, so a third worker keeps two cores busy.
test: .venv/.dev
	$(PYTEST) --numprocesses 3 --dist worksteal

coverage: .venv/.dev
	$(PYTEST) --numprocesses 2 --dist worksteal --cov

# Tests that share an install or a server are in one group, and so on one worker.
test-real: .venv/.dev
	$(PYTEST) --numprocesses 2 --dist loadgroup -m real

# GPU_PYTHON names a Python that has the packages already, and then nothing is installed.
test-gpu: $(if $(GPU_PYTHON),,.venv/.dev)
	CUDA_VISIBLE_DEVICES=$${CUDA_VISIBLE_DEVICES-0} HF_HUB_OFFLINE=1 HF_HUB_DISABLE_PROGRESS_BARS=1 \
		PYTHONPATH=gateway:trainers:agent:$$PYTHONPATH \
		$(or $(GPU_PYTHON),$(BIN)/python) -m pytest tests/gpu --confcutdir tests/gpu -m real -s --timeout 480 --durations 5

test-slow: .venv/.dev
	$(BIN)/pytest -m slow --durations 5

test-image: .venv/.dev
	$(BIN)/pytest -m image

test-harbor: .venv/.dev
	$(BIN)/pytest -m harbor

# Everything is fetched first, because the tests run with no network but loopback.
test-clients: .venv/.dev
	$(BIN)/python -m tests.clients.install
	HF_HUB_OFFLINE=1 unshare --map-root-user --net $(BIN)/python tests/support/loopback.py $(BIN)/pytest -m clients

FUZZ_SECONDS ?= 600
fuzz: .venv/.dev
	$(INSTALL) atheris
	for target in requests samples journals; do \
		$(BIN)/python -m tests.support.fuzz $$target -max_total_time=$(FUZZ_SECONDS) -timeout=60 -len_control=0 || exit; \
	done

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python -m bench.turns

# It mounts a small disk, to fill.
bench-chaos: .venv/.dev
	unshare --map-root-user --mount $(BIN)/python -m bench.chaos

# Any other program in bench/, such as bench-learn or bench-streams.
bench-%: .venv/.dev
	$(BIN)/python -m bench.$*

# Pins what is in .venv now. torch loses its build's suffix, so that each machine gets its own build.
constraints:
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' > constraints.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Rolltap needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.%: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv. The first time takes a few minutes."
	$(INSTALL) --editable '.[$*]' $(if $(filter dev,$*),--editable agent)
	@touch $@
