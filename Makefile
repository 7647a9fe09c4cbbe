# `make` builds .venv/bin/hysparse. `make demo` and `make test` build it too. Each installs what is missing.
PYTHON ?= python3
CUDA ?= AUTO
UNITY ?= ON
JOBS ?= $(shell nproc)

export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
# pip is told not to compile Python modules, most of which are never used. Those that are must be compiled only once.
unexport PYTHONDONTWRITEBYTECODE

BUILD_PACKAGES := g++ cmake ninja-build python3-dev python3-venv libhwy-dev \
                  nlohmann-json3-dev libxxhash-dev libyaml-cpp-dev libgtest-dev libgmock-dev
TEST_PACKAGES := clang-format clang-tidy chromium

BIN := .venv/bin
PIP := $(BIN)/pip --disable-pip-version-check
CCACHE := $(if $(shell command -v ccache),CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache)
DEFINES := HYSPARSE_TESTS=ON HYSPARSE_UNITY=$(UNITY) $(CCACHE)
# One release tree, build/, serves the command, the tests, the wheel and the C++ package.
SHARED_TREE := --no-build-isolation --config-settings=build-dir=build \
               $(addprefix --config-settings=cmake.define.,HYSPARSE_CUDA=$(CUDA) $(DEFINES))
CXX_FILES = $(shell find include src python/bindings tests bench examples -regex '.*\.\(h\|cpp\|cuh\|cu\)')
# Sanitizers slow tests tenfold, so they see those of every back end only on the tuned one. Release tests run on all.
NOT_SANITIZED := On/*/reference:On/*/*_portable
# Slow ones whose twins, on another variant of that back end, reach the same code.
NOT_SANITIZED := $(NOT_SANITIZED):On/Attention.*/cpu_f32:On/Selection.*/cpu_f32:On/RowOperations.*/cpu_bf16
NOT_SANITIZED := $(NOT_SANITIZED):On/Cpu.Selection*/cpu_int8
# Long sweeps that use threads as the others do.
ONLY_ARITHMETIC := On/Checkpoints.*:On/*Properties.*:Snapshots.AreThinned*:GuessBudget.*

.PHONY: all demo test lint test-cpp test-sanitized test-threads test-python test-install test-bare wheel format tools clean
.NOTPARALLEL:

all: $(BIN)/pip
	@cmake/install-packages.sh $(BUILD_PACKAGES)
	@$(PIP) install --quiet scikit-build-core nanobind
	@echo "Compiling. The first time takes some minutes."
	@$(PIP) install --quiet --no-compile $(SHARED_TREE) --editable '.$(EXTRAS)'

$(BIN)/pip:
	@cmake/install-packages.sh $(BUILD_PACKAGES)
	$(PYTHON) -m venv .venv

demo: all
	$(BIN)/python examples/demo.py

# The other checks often leave a core idle, so the sanitized trees are built and tested beside them.
test:
	@cmake/install-packages.sh $(BUILD_PACKAGES) $(TEST_PACKAGES)
	@mkdir -p build-sanitized
	@nice -n 19 $(MAKE) test-sanitized test-threads > build-sanitized/make.log 2>&1 & \
	 $(MAKE) --no-print-directory lint test-cpp test-python test-install; others=$$?; \
	 wait $$!; sanitized=$$?; \
	 cat build-sanitized/make.log; \
	 [ $$others = 0 ] && [ $$sanitized = 0 ]

tools:
	@cmake/install-packages.sh $(BUILD_PACKAGES) $(TEST_PACKAGES)
	@$(MAKE) --no-print-directory all EXTRAS='[test]'

lint: tools
	@if clang-format --version | grep -q 'version 14\.'; then clang-format --dry-run --Werror $(CXX_FILES); \
	 else echo "Not checking the layout of C++: it is that of clang-format 14, and other versions differ."; fi
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/python cmake/tidy.py build $(JOBS)

format: tools
	@clang-format -i $(CXX_FILES)
	$(BIN)/ruff format

test-cpp: tools
	cmake --build build
	ctest --test-dir build --output-on-failure --parallel $(JOBS)

test-sanitized:
	@cmake/install-packages.sh $(BUILD_PACKAGES)
	cmake -B build-sanitized -G Ninja $(addprefix -D,HYSPARSE_SANITIZE=ON HYSPARSE_CUDA=OFF $(DEFINES))
	cmake --build build-sanitized --target hysparse_cpu $(addsuffix _test,backend checkpoint plan cache engine)
	GTEST_FILTER='-$(NOT_SANITIZED)' ctest --test-dir build-sanitized --output-on-failure --parallel $(JOBS)

# ThreadSanitizer cannot place its memory among randomised addresses.
test-threads:
	@cmake/install-packages.sh $(BUILD_PACKAGES)
	cmake -B build-threads -G Ninja $(addprefix -D,HYSPARSE_SANITIZE_THREADS=ON HYSPARSE_CUDA=OFF $(DEFINES))
	cmake --build build-threads --target engine_test hysparse_cpu
	setarch -R build-threads/bin/engine_test --gtest_brief=1 --gtest_filter='-$(NOT_SANITIZED):$(ONLY_ARITHMETIC)'

test-python: tools
	$(BIN)/pytest --quiet --durations=10

wheel: all
	rm -rf dist
	@$(PIP) wheel --quiet $(SHARED_TREE) --no-deps --wheel-dir dist .
	@ls dist/*.whl

test-install: wheel
	tests/install/check.sh $(BIN)/python

test-bare: wheel
	@cmake/install-packages.sh debootstrap
	tests/install/bare.sh $(BIN)/python

clean:
	rm -rf build build-sanitized build-threads dist .venv
