# Each target sets up .venv and builds what it needs first. `make help` lists them.

PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PIP := $(BIN)/python -m pip install --quiet
# One thread for each worker's PyTorch, or their idle threads would spin on each other's cores.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest
WORKERS ?= 2
export PATH := $(BIN):$(PATH)

# $(call sources,FOLDERS,TESTS) lists the files that pass find's tests, and are not built.
sources = $(shell find $(1) \( -name build -o -name __pycache__ \) -prune -o -type f \( $(2) \) -print)
C_SOURCES := $(call sources,dialects runtime examples tests,-name '*.[ch]' -o -name '*.cpp')
BACKEND_SOURCES := $(call sources,examples/backends,-true)
# Debian's packages: for the hip and opencl backends, the OpenBLAS example, and the HTML report.
TEST_PROGRAMS := clang-22 lld-22 llvm-22 ocl-icd-opencl-dev pocl-opencl-icd libopenblas0-pthread \
	chromium
NATIVE_SOURCES := CMakeLists.txt $(filter dialects/% runtime/%,$(C_SOURCES)) \
	$(shell find dialects runtime -name CMakeLists.txt -o -name '*.td')
FORMATTED := $(C_SOURCES) \
	$(shell find compiler tests -name '*.cu' -o -name '*.cuh') \
	$(shell find compiler -name '*.h' -o -name '*.cpp')

# $(call install,TABLE,KEY[,OPTIONS]) installs a list of requirements from pyproject.toml.
install = $(BIN)/python -c 'import tomllib; \
	print(*tomllib.load(open("pyproject.toml", "rb"))["$(1)"]["$(2)"], sep="\n")' \
	> .venv/$(1)-$(2).txt && $(PIP) $(3) --requirement .venv/$(1)-$(2).txt

.PHONY: help setup backends test-programs demo test test-python test-lit test-runtime lint format \
	docs test-models test-slow test-opinfo test-random fuzz test-packaging bench bench-attention \
	bench-generation bench-int8 bench-ranks bench-perplexity bench-costs bench-planning llama-cpp \
	bench-training bench-memory bench-corruption bench-convergence gpu-bundle surface \
	bench-latency bench-cliffs iree
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "%-17s %s\n", $$1, $$2 }' Makefile

setup: .venv/built ## Make .venv, and build Oarlock into it

backends: .venv/backends ## Also install the example backends

test-programs: ## On Debian, install the programs that those and the tests need
	@! command -v dpkg-query > /dev/null || .ci/install $(TEST_PROGRAMS)

demo: setup ## Compile a Hub model, run it, and compare it with PyTorch
	$(BIN)/python examples/demo.py

test: test-python test-lit test-runtime lint ## Run all that CI runs

test-python: backends ## Run pytest
	$(PYTEST) --numprocesses $(WORKERS) --dist worksteal

test-lit: backends ## Run the tests of the IR and the passes
	$(BIN)/lit --succinct --verbose lit_tests

test-runtime: setup ## Run the runtime's C tests under ASan and UBSan
	cmake -S runtime -B build/sanitized -DOARLOCK_BUILD_TESTS=ON -DOARLOCK_SANITIZE=ON \
		-DPython_EXECUTABLE=$(BIN)/python
	cmake --build build/sanitized --parallel $(WORKERS)
	ctest --test-dir build/sanitized --output-on-failure --no-tests=error

lint: backends ## Check style, types and the direction of imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	@$(BIN)/clang-format --dry-run --Werror $(FORMATTED)

format: .venv/tools ## Format the sources
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(FORMATTED)

docs: setup ## Write the generated pages: the dialect, and the supported ops
	$(BIN)/python dialects/write_reference.py > build/dialect.md
	mv build/dialect.md docs/dialect.md
	$(BIN)/python tests/ops/write_supported_ops.py > build/supported-ops.md
	mv build/supported-ops.md docs/supported-ops.md

surface: setup ## Record additions to the public API, flags and headers
	$(BIN)/python tests/compatibility/record_surface.py

test-models: backends ## Compare every model with PyTorch (downloads 2.5 GB)
	$(PYTEST) --numprocesses $(WORKERS) --dist worksteal tests/models tests/generation \
		tests/quantization/test_real_recipes.py -m "not slow"
	$(PYTEST) tests/experts tests/sharding tests/backends tests/training tests/docs -m all_models

test-slow: backends ## Run the tests that take minutes or gigabytes
	@command -v mpiexec.openmpi > /dev/null || .ci/install openmpi-bin
	$(PYTEST) -m slow

test-random: setup ## Compare 5,000 random programs with the interpreter, on cpu and simt
	OMP_NUM_THREADS=1 $(BIN)/python tests/compiler/run_random_programs.py $(ARGS)

fuzz: setup ## Fuzz the artifact loader for ten minutes, under ASan and UBSan
	@.ci/install clang-22 libclang-rt-22-dev
	CC=clang-22 cmake -S runtime -B build/fuzz -DOARLOCK_BUILD_TESTS=ON -DOARLOCK_SANITIZE=ON \
		-DOARLOCK_FUZZ=ON -DPython_EXECUTABLE=$(BIN)/python
	cmake --build build/fuzz --parallel $(WORKERS) --target fuzz_loader
	PYTHONPATH=tests/backends:tests/devices:tests/models:tests/ranks:tests/weights \
		$(BIN)/python tests/runtime/fuzz_seeds.py build/fuzz/corpus
	cd build/fuzz && tests/fuzz_loader corpus -max_total_time=600 -max_len=100000 -timeout=30 $(ARGS)

test-opinfo: setup ## Run all of PyTorch's OpInfo samples; ARGS=--help lists the options
	$(BIN)/python tests/ops/run_opinfo.py $(ARGS)

test-packaging: setup ## Install from a wheel and from git, and run each outside the checkout
	$(PYTEST) tests/packaging -m packaging

bench: setup .venv/peers ## Time Oarlock against its peers; ARGS=--help lists the options
	HF_HUB_DISABLE_TELEMETRY=1 $(BIN)/python benchmarks/latency.py $(ARGS)
	$(if $(ARGS),,HF_HUB_DISABLE_TELEMETRY=1 $(BIN)/python benchmarks/latency.py --cliffs)
	$(if $(ARGS),,HF_HUB_DISABLE_TELEMETRY=1 $(BIN)/python benchmarks/generation.py)
	$(if $(ARGS),,HF_HUB_DISABLE_TELEMETRY=1 $(BIN)/python benchmarks/int8.py)
	$(if $(ARGS),,HF_HUB_DISABLE_TELEMETRY=1 $(BIN)/python benchmarks/tensor_parallel.py)
	$(if $(ARGS),,$(BIN)/python benchmarks/attention.py)
	$(if $(ARGS),,HF_HUB_DISABLE_TELEMETRY=1 $(BIN)/python benchmarks/training.py)
	$(if $(ARGS),,HF_HUB_DISABLE_TELEMETRY=1 $(BIN)/python benchmarks/corruption.py)

bench-latency: setup .venv/peers ## Time only the six models against their peers
	HF_HUB_DISABLE_TELEMETRY=1 $(BIN)/python benchmarks/latency.py $(ARGS)

bench-cliffs: setup .venv/peers ## Time them at other sizes and on one thread, and five other models
	HF_HUB_DISABLE_TELEMETRY=1 $(BIN)/python benchmarks/latency.py --cliffs $(ARGS)

iree: .venv/iree ## Install IREE, as an optional peer in those two

bench-training: setup ## Time training steps against PyTorch, and measure their memory
	HF_HUB_DISABLE_TELEMETRY=1 $(BIN)/python benchmarks/training.py $(ARGS)

bench-memory: setup ## Time a GPT-2 training step in half of its arena
	HF_HUB_DISABLE_TELEMETRY=1 $(BIN)/python benchmarks/memory_budget.py $(ARGS)

bench-corruption: setup ## Time a GPT-2 training step with and without the checks for corruption
	HF_HUB_DISABLE_TELEMETRY=1 $(BIN)/python benchmarks/corruption.py $(ARGS)

bench-attention: setup ## Time masked attention against SDPA and FlexAttention
	$(BIN)/python benchmarks/attention.py $(ARGS)

bench-generation: setup ## Time decoding in each precision, against peers and the memory's bandwidth
	$(BIN)/python benchmarks/generation.py $(ARGS)

bench-int8: setup .venv/peers ## Time BERT in int8 against ONNX Runtime's dynamic INT8
	$(BIN)/python benchmarks/int8.py $(ARGS)

bench-ranks: setup ## Time BERT on two ranks against one, and against PyTorch's DTensor
	$(BIN)/python benchmarks/tensor_parallel.py $(ARGS)

bench-perplexity: setup ## Measure each recipe's perplexity, beside a PyTorch simulation
	$(BIN)/python benchmarks/perplexity.py $(ARGS)

llama-cpp: .venv/llama-cpp ## Build llama.cpp for this processor, as a peer in bench-generation

bench-convergence: setup ## Train a small Llama under each recipe, and compare the losses with bf16's
	$(BIN)/python benchmarks/convergence.py $(ARGS)

bench-costs: setup ## Measure compile time, and oar-run's start-up and memory
	$(BIN)/python benchmarks/costs.py $(ARGS)

bench-planning: setup ## Time the search for a plan at 7B, and partitioning for 512 devices at 70B
	$(BIN)/python benchmarks/planning.py $(ARGS)

gpu-bundle: setup ## Write build/gpu-bundle, which checks and times Oarlock on an H100
	$(BIN)/python bundle/make_bundle.py build/gpu-bundle $(ARGS)

.venv/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or \
		sys.exit("Oarlock needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/tools: pyproject.toml | .venv/pyvenv.cfg
	@echo "Installing the build requirements"
	@$(call install,build-system,requires)
	@command -v cmake > /dev/null || $(PIP) cmake
	@echo "Installing PyTorch and the test tools"
	@$(call install,dependency-groups,test)
	@# Apart from the rest, since PyTorch would use this Triton, and transformers this torchao.
	@$(call install,dependency-groups,oracles,--no-deps --upgrade --target .venv/oracles)
	@# Only NCCL's header is of use, and its library takes 200 MB.
	@rm -rf .venv/oracles/nvidia/nccl/lib
	@touch $@

.venv/built: .venv/tools $(NATIVE_SOURCES)
	@echo "Building Oarlock"
	@$(PIP) --no-build-isolation --editable '.[torch,cuda,mpi,cpp]'
	@touch $@

.venv/backends: .venv/built $(BACKEND_SOURCES) | test-programs
	@echo "Installing the example backends"
	@$(PIP) --no-build-isolation --no-deps --force-reinstall $(wildcard examples/backends/*/)
	@touch $@

.venv/peers: .venv/tools
	@echo "Installing ONNX Runtime and OpenVINO"
	@$(call install,dependency-groups,bench)
	@touch $@

.venv/iree: .venv/tools
	@echo "Installing IREE"
	@$(call install,dependency-groups,iree)
	@touch $@

# From source, since a ready-made build need not use this processor's instructions.
.venv/llama-cpp: .venv/tools
	@echo "Building llama.cpp, which takes minutes"
	@export CMAKE_ARGS="-DLLAVA_BUILD=OFF"; \
		$(call install,dependency-groups,llama-cpp,--no-binary llama-cpp-python)
	@touch $@
