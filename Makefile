PYTHON ?= python3
VENV ?= .venv
PROMPT ?= Explain in three sentences what a mixture-of-experts model is.
export PROMPT

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt $(BYTECODE)
READ_LIST := $(BIN)/python -c 'import sys, tomllib; \
	print(*tomllib.load(open("pyproject.toml", "rb"))[sys.argv[1]][sys.argv[2]], sep="\n")'
OLD_SDNQ := $(VENV)/sdnq-0.1.9
OLD_RAY := $(VENV)/ray-2.53
CUTLASS := $(VENV)/cutlass-4.2
NATIVE := $(wildcard pipe/native/*/*.cpp pipe/native/*/*.h)
CLANG_FORMATTED := $(shell find pipe tests bench -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

ifneq ($(shell uname -s),Linux)
$(error pipe runs on Linux and WSL2 only. On Windows, run `wsl --install` and clone pipe inside it. \
On macOS, use a Linux virtual machine or container)
endif

.PHONY: run test pytest test-builds sanitize lint format install tools

run: install
	$(BIN)/pipe run --devices cpu,cpu -n 256 -p "$$PROMPT"

# pip, apt and mypy each use one core, so they run beside the compiler. Most modules that pip would compile
# are never imported, so the tests write the bytecode of the others.
test:
	$(MAKE) --jobs --no-print-directory lint pytest BYTECODE=--no-compile

# In CI, a test that lacks an oracle or a tool fails. The tests of clusters mostly wait, so two cores take three processes.
pytest: $(VENV)/.installed $(VENV)/.dev tools $(OLD_SDNQ) $(OLD_RAY) $(CUTLASS)
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= PIPE_SDNQ_OLD=$(abspath $(OLD_SDNQ)) PIPE_CUTLASS=$(abspath $(CUTLASS)) \
		PIPE_RAY_OLD=$(abspath $(OLD_RAY)) $(BIN)/python -m pytest $(if $(CI),-p tests.support.skips) --numprocesses 3 --dist loadfile --no-loadscope-reorder

# The suite builds a sample of the CUDA kernels. This builds each for each architecture.
test-builds: $(VENV)/.installed $(VENV)/.dev
	PIPE_EVERY_BUILD=1 $(BIN)/python -m pytest --numprocesses auto tests/e2e/test_cuda_builds.py

# The tests of the page and of several hosts need these. Only root can install them.
tools:
	@if [ "$$(id -u)" = 0 ] && command -v apt-get > /dev/null; then \
		{ command -v chromium || command -v chromium-browser || command -v google-chrome; } > /dev/null && \
		command -v ip > /dev/null || \
		{ apt-get update -q && apt-get install -qy --no-install-recommends chromium iproute2; } || true; fi

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CLANG_FORMATTED)
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix --exit-zero .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CLANG_FORMATTED)

install:
	@$(MAKE) --jobs --no-print-directory --silent $(VENV)/.dependencies $(VENV)/.installed

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo 'pipe needs Python 3.11 or later. Name one, as in: make run PYTHON=python3.12' >&2; exit 2; }
	@command -v $(firstword $(CXX)) > /dev/null || command -v c++ > /dev/null || \
		{ echo 'pipe needs a C++ compiler. On Debian or Ubuntu: sudo apt install g++' >&2; exit 2; }
	$(PYTHON) -m venv $(VENV)

# The build is nice, so that pip keeps a whole core beside it.
$(VENV)/.installed: pyproject.toml CMakeLists.txt $(NATIVE) | $(BIN)/pip
	@echo 'Installing into $(VENV). Compiling the kernels takes a few minutes on two cores.'
	MAKEFLAGS= nice $(INSTALL) --no-deps --editable .
	touch $@

$(VENV)/.dependencies: pyproject.toml constraints.txt | $(BIN)/pip
	$(READ_LIST) project dependencies > $@.txt
	$(INSTALL) --requirement $@.txt
	touch $@

# Only pip 25.1 and later can read a dependency group by itself.
$(VENV)/.dev: pyproject.toml | $(VENV)/.dependencies
	$(READ_LIST) dependency-groups dev > $@.txt
	$(INSTALL) --requirement $@.txt
	touch $@

# Its checkpoints differ from the newest release's, so the tests need both.
$(OLD_SDNQ): | $(VENV)/.dev
	$(INSTALL) --no-deps --target $@ sdnq==0.1.9

# The oldest that pipe runs on.
$(OLD_RAY): | $(VENV)/.dev
	$(INSTALL) --no-deps --target $@ ray==2.53.0

# Only the headers are used: CuTe's say which lane holds what on tensor cores.
$(CUTLASS): | $(VENV)/.dev
	$(INSTALL) --no-deps --target $@ 'nvidia-cutlass==4.2.*' 'nvidia-cuda-cccl==13.*' 'nvidia-cuda-crt==13.*' \
		'nvidia-cuda-runtime==13.*'

# The tests of the C++ code under AddressSanitizer and UBSan, for one instruction set. Needs GCC.
ISA ?= avx2
SANITIZED := build/sanitized
SANITIZERS := -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer
SANITIZED_TESTS ?= $(addprefix tests/pipe/,backends/test_kernels.py backends/test_integer_types.py \
	backends/test_sparse_attention.py backends/test_splitting.py backends/test_pool_client.py experts worker/test_expert_pool.py \
	worker/test_interleaver.py engine/speculation/test_mtp.py formats/io/test_direct.py)

sanitize: export PATH := $(abspath $(BIN)):$(PATH)
sanitize: $(VENV)/.installed $(VENV)/.dev
	cmake -G Ninja -S . -B $(SANITIZED) -DCMAKE_BUILD_TYPE=Debug \
		-DCMAKE_CXX_FLAGS_DEBUG='$(SANITIZERS)' -DPython_EXECUTABLE=$(abspath $(BIN))/python \
		-Dnanobind_DIR="$$($(BIN)/python -m nanobind --cmake_dir)"
	cmake --build $(SANITIZED) --parallel 2 --target _kernels_$(ISA)
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 PIPE_SANITIZED=$$(echo $(SANITIZED)/_kernels_$(ISA).*.so) OMP_NUM_THREADS=1 \
		$(BIN)/python -m pytest -p tests.support.sanitizers --capture=sys $(SANITIZED_TESTS) \
		-k "not instruction_set_that_is_not_there"
