# Every target sets up what it needs, under .venv and .venvs.
PYTHON ?= python3
ENGINE_PYTHON ?= python3.11
TORCH ?= torch==2.13.0
JOBS ?= 2
ENGINE_TESTS ?= engines
TWIN_TESTS ?= $(LOCAL)
GPU_PYTHON_VERSION ?= 3.12
GPU_WHEELS ?= isal msgspec nvidia-ml-py nvtx plotly prometheus-client 'importlib-metadata<9'

# Installs skip compiling, since little of each package is ever imported. What is, must be cached.
unexport PYTHONDONTWRITEBYTECODE

BIN := .venv/bin
BUILD_CORE := gpuprof_auto/inside/core/native/build.py
GPU_SITE := $(abspath .venvs/gpu-site)
LOCAL := not engines and not gpu and not installs
PYTEST := $(BIN)/pytest -n $(JOBS) --dist worksteal
ENGINES := $(patsubst tests/engines/pins/%.txt,.venvs/%/installed,$(wildcard tests/engines/pins/*.txt))
# Without micromamba, the tests use the nsys on PATH, or skip.
NSYS := $(if $(shell command -v micromamba),.venvs/nsys/installed)

WITHOUT_TORCH := tests/settings tests/released tests/inside/core \
	$(addprefix tests/faults/test_,fuzzing.py of_concurrency.py of_mapped_files.py of_signal_handlers.py) \
	$(addprefix tests/outside/,readers writer merge diff test_redact.py) -k 'not of_a_run'
OF_TORCH := $(addprefix tests/inside/,spans steps capture/test_captures.py capture/test_hazards.py) \
	-k 'not paths_down_to_the_depth'  # that one needs Transformers
OF_THE_CORE := tests/inside/core tests/inside/log tests/inside/spans/test_wrappers.py \
	$(addprefix tests/faults/test_of_,concurrency.py mapped_files.py signal_handlers.py)

.PHONY: demo test test-slow test-twin test-sanitized test-engines test-gpu test-installs test-versions
.PHONY: core engines gpu-wheels lint benchmarks soak

demo: .venv/installed-demo
	$(BIN)/gpuprof-run --capture prefill:2,decode:5 $(BIN)/python examples/serve.py

test: core
	$(PYTEST) -m '$(LOCAL) and not slow'

test-slow: core
	$(PYTEST) -m '$(LOCAL) and slow'

test-twin: .venv/installed-dev
	GPUPROF_PURE_PYTHON=1 $(PYTEST) -m '$(TWIN_TESTS)' tests/inside tests/faults

# Python frees little as it exits, so leaks are left to test_references.py. C++ exceptions need libstdc++.
test-sanitized: .venv/installed-dev
	trap '$(BIN)/python $(BUILD_CORE)' EXIT; \
	$(BIN)/python $(BUILD_CORE) -g -fsanitize=address,undefined -fno-sanitize-recover=all && \
	LD_PRELOAD="$$(cc -print-file-name=libasan.so) $$(cc -print-file-name=libstdc++.so.6)" PYTHONMALLOC=malloc \
	ASAN_OPTIONS=detect_leaks=0:handle_sigbus=0 $(PYTEST) $(OF_THE_CORE)

test-engines: engines
	tests/engines/loopback.sh $(PYTEST) -m '$(ENGINE_TESTS)' tests/engines

# Needs no network. It takes torch, Transformers and pytest from $(PYTHON), and the rest from gpu-wheels.
test-gpu:
	$(if $(wildcard .gpu-wheels/gpuprof_auto-*.whl),,$(error first run `make gpu-wheels`, where there is a network))
	rm -rf $(GPU_SITE)
	$(PYTHON) -m pip install -q --no-index --no-deps --no-compile --target $(GPU_SITE) .gpu-wheels/*.whl
	PYTHONPATH=$(GPU_SITE) PATH="$(GPU_SITE)/bin:$$PATH" $(PYTHON) -m pytest -m gpu tests/gpu
	PYTHONPATH=$(GPU_SITE) $(PYTHON) -m benchmarks.device_calls

gpu-wheels: .venvs/python-$(GPU_PYTHON_VERSION)/bin/pip
	rm -rf .gpu-wheels
	$< wheel -q --no-deps -w .gpu-wheels . $(GPU_WHEELS)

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
	-$(BIN)/python -m benchmarks.request_cost
	-$(BIN)/python -m benchmarks.long_run
	-tests/engines/loopback.sh $(BIN)/python -m benchmarks.request_accuracy
	-tests/engines/loopback.sh $(BIN)/python -m benchmarks.hang_accuracy
	-$(BIN)/python -m benchmarks.gpu_accuracy
	-$(BIN)/python -m benchmarks.rank_accuracy_on_gpu

soak: engines
	tests/engines/loopback.sh $(BIN)/python -m benchmarks.soak

# Downloads come first, because the engines run without a network.
engines: core $(ENGINES) $(NSYS)
	$(ENGINE_PYTHON) $(BUILD_CORE)
	$(BIN)/python -m tests.engines.downloads

# An install builds the core too, but passes over an error in it.
core: .venv/installed-dev
	$(BIN)/python $(BUILD_CORE)

.venv/installed-%: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile '$(TORCH)'
	$(BIN)/pip install -q --no-compile -e '.[$*]'
	touch $@

.venvs/python-%/bin/pip:
	micromamba create -qy -p $(abspath .venvs/python-$*) -c conda-forge python=$* pip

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
