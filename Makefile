# Every target sets up what it needs, under .venv and .venvs.
PYTHON ?= python3
ENGINE_PYTHON ?= python3.11
TORCH ?= torch==2.13.0
JOBS ?= 2
ENGINE_TESTS ?= engines

# Installs skip compiling, since little of each package is ever imported. What is, must be cached.
unexport PYTHONDONTWRITEBYTECODE

BIN := .venv/bin
PYTEST := $(BIN)/pytest -n $(JOBS) --dist worksteal
ENGINES := $(patsubst tests/engines/pins/%.txt,.venvs/%/installed,$(wildcard tests/engines/pins/*.txt))
# Without micromamba, the tests use the nsys on PATH, or skip.
NSYS := $(if $(shell command -v micromamba),.venvs/nsys/installed)

WITHOUT_TORCH := tests/settings tests/released tests/faults/test_fuzzing.py \
	$(addprefix tests/outside/,readers writer merge diff test_redact.py) -k 'not of_a_run'
OF_TORCH := $(addprefix tests/inside/,spans steps capture/test_captures.py capture/test_hazards.py) \
	-k 'not paths_down_to_the_depth'  # that one needs Transformers

.PHONY: demo test test-engines test-gpu test-installs test-versions lint engines benchmarks soak

demo: .venv/installed-demo
	$(BIN)/gpuprof-run --capture prefill:2,decode:5 $(BIN)/python examples/serve.py

test: .venv/installed-dev
	$(PYTEST)

test-engines: engines
	tests/engines/loopback.sh $(PYTEST) -m '$(ENGINE_TESTS)' tests/engines

test-gpu: .venv/installed-test-gpu
	$(BIN)/pytest -m gpu tests/gpu

test-installs: .venv/installed-dev
	$(PYTEST) -m installs tests/test_installs.py

test-versions: test-python-3.10 test-python-3.12 test-python-3.13 test-torch-oldest test-torch-newest

test-python-%:
	micromamba create -qy -p $(abspath .venvs/$@) -c conda-forge python=$* pip
	$(call test_in,.venvs/$@,$(WITHOUT_TORCH))

test-torch-oldest:
	micromamba create -qy -p $(abspath .venvs/$@) -c conda-forge python=3.10 pip pytorch-cpu=2.5.1 'numpy<2'
	$(call test_in,.venvs/$@,$(OF_TORCH))

test-torch-newest:
	$(PYTHON) -m venv .venvs/$@
	.venvs/$@/bin/pip install -q torch==2.14.1
	$(call test_in,.venvs/$@,$(OF_TORCH))

test_in = $(1)/bin/pip install -q -e '.[test]' && $(1)/bin/pytest -q -n $(JOBS) $(2)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

benchmarks: engines .venvs/hta/installed
	$(if $(TRACES),,$(error name the folder of real inference traces: TRACES=../shared/traces/kineto/inference))
	-tests/engines/loopback.sh $(BIN)/python -m benchmarks.span_cost
	-tests/engines/loopback.sh $(BIN)/python -m benchmarks.step_cost
	-tests/engines/loopback.sh $(BIN)/python -m benchmarks.capture_pause
	-$(BIN)/python -m benchmarks.trace_tools $(TRACES)/sglang-mi300x-prefill.json.gz
	-$(BIN)/python -m benchmarks.report_cost $(TRACES)/sglang-mi300x-prefill.json.gz
	-tests/engines/loopback.sh $(BIN)/python -m benchmarks.rank_accuracy $(TRACES)
	-$(BIN)/python -m benchmarks.rank_scale
	-$(BIN)/python -m benchmarks.stall_accuracy
	-$(BIN)/python -m benchmarks.diff_accuracy

soak: engines
	tests/engines/loopback.sh $(BIN)/python -m benchmarks.soak

# Downloads come first, because the engines run without a network.
engines: .venv/installed-dev $(ENGINES) $(NSYS)
	$(BIN)/python -m tests.engines.downloads

.venv/installed-%: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile '$(TORCH)'
	$(BIN)/pip install -q --no-compile -e '.[$*]'
	touch $@

.venvs/hta/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q HolisticTraceAnalysis==0.5.0
	touch $@

# conda-forge has nsys only inside Nsight Compute.
.venvs/nsys/installed:
	micromamba create -qy -p $(abspath $(@D)) -c conda-forge --no-deps nsight-compute
	touch $@

.venvs/%/installed: tests/engines/pins/%.txt pyproject.toml
	$(ENGINE_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q --no-compile '$(TORCH)'
	$(@D)/bin/pip install -q --no-compile --no-deps -r $<
	$(@D)/bin/pip install -q --no-compile --no-warn-conflicts -e .
	touch $@
