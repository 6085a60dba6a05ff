# Needs a C++20 compiler and Python 3.10 or newer. Everything else goes into .venv/ and build/.
PYTHON ?= python3
JOBS ?= $(shell nproc)

BIN := $(CURDIR)/.venv/bin
BUILD := build/make
export PATH := $(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

# The files under these folders, less what builds leave there.
files = $(shell find $(1) -type f -not -path '*/__pycache__/*' -not -name '*.so' -not -name '*.so.2' -not -name _core.pyi)
CXX_FILES := $(filter %.c %.cpp %.h %.hpp %.cuh %.cu,$(call files,include src python tests bench tools examples))
PACKAGE_FILES := CMakeLists.txt pyproject.toml $(call files,cmake include src python)

.PHONY: demo test packages sanitize races emulate emulate-quick kernels vllm vllm-quick lint format clean
.NOTPARALLEL:
.PRECIOUS: .venv/group-%

demo: .venv/installed
	$(BIN)/turnout run

# Programs take turns on a GPU: ranks wait for each other's kernels, and one test counts free memory.
TEST_JOBS = $(shell nvidia-smi -L >/dev/null 2>&1 && echo 1 || echo $(JOBS))
test: .venv/group-test $(BUILD)/tests/cpp
	$(BIN)/cmake --build $(BUILD)
	$(BIN)/ctest --test-dir $(BUILD) --output-on-failure --no-tests=error -j $(TEST_JOBS)
	$(BIN)/pytest

PACKAGES ?= wheel sdist git cmake
packages: $(BUILD)/tests/cpp
	tools/check_install.sh $(BUILD) $(PACKAGES)

build-%: .venv/group-build
	$(BIN)/cmake --preset $*
	$(BIN)/cmake --build --preset $*

sanitize: build-sanitize
	$(BIN)/ctest --preset sanitize -j $(JOBS)

# The ranks that are threads, without UCX, whose own threads the sanitizer cannot follow. Some
# kernels spread mappings more widely than it allows, unless that is turned off.
RACES := *Shuffled:Cpu/Collectives*:Cpu/DeviceApi*:Cpu/Dispatch*:Cpu/Failure*:Cpu/LifeCycle*:Cpu/Messages*:Cpu/Parallel*:Proxy*:-Gpu*:*Processes*:*Cycles*:*Dies*:*Ucx*
FIXED_LAYOUT = $(shell setarch -R true 2>/dev/null && echo setarch -R)
races: build-races
	TSAN_OPTIONS=halt_on_error=1 $(FIXED_LAYOUT) build/races/tests/cpp/test_comm --gtest_brief=1 --gtest_filter='$(RACES)'
	$(FIXED_LAYOUT) $(BIN)/ctest --test-dir build/races -R weakened --no-tests=error

# The GPU tests, less those that would take hours or need real timing.
EMULATED ?= Gpu*:-*Large*:*Repeats*
emulate: $(BUILD)/tests/cpp
	$(BIN)/cmake --build $(BUILD) --target emulator test_ops test_plan
	printf '%s\n' $(BUILD)/tests/cpp/test_ops $(BUILD)/tests/cpp/test_plan | xargs -I{} -P $(JOBS) \
	  tests/emulator/run.sh $(BUILD) {} --gtest_brief=1 --gtest_filter='$(EMULATED)'

# Small cases of the formats, main loops, row maps and epilogues, of routing and of packing.
QUICK := Gpu/Small.*Linear/*_5:Gpu/Small.*/nvfp4*:Gpu/SmallFeatures.*_3:Gpu/Gather.SmallCase*bfloat16*
QUICK := $(QUICK):Gpu/WeightMemory.*nvfp4*:GpuSmall*:GpuTilings.Small*:GpuEightBits.Small*:GpuGemv.Small*:GpuFused.Small*
emulate-quick:
	$(MAKE) emulate EMULATED='$(QUICK)'

# With 3, each of the three compilers takes a third of the kernels.
KERNEL_SHARES ?= 1
kernels: $(BUILD)/tests/cpp
	$(BIN)/cmake --build $(BUILD) --target compile_kernels
	tools/check_compilers.sh $(BUILD)/compile_kernels build/nvrtc $(KERNEL_SHARES)

# vLLM pins other versions of the tests' oracles, so it gets an environment of its own.
VLLM_RELEASE ?= 0.26.0
VLLM_TESTS ?= tests/vllm
VLLM := $(CURDIR)/build/vllm-$(VLLM_RELEASE)
vllm: .venv/group-test .venv/installed $(VLLM)/installed
	TURNOUT_VLLM_PYTHON=$(VLLM)/bin/python $(BIN)/pytest $(VLLM_TESTS)

vllm-quick: VLLM_TESTS = tests/vllm/test_engine.py -k 'test_families and glm'
vllm-quick: vllm

# Our own pip resumes a broken download, which the one that comes with Python may not.
VLLM_PIP := $(BIN)/pip --python $(VLLM)/bin/python
$(VLLM)/installed: .venv/installed
	$(PYTHON) -m venv --without-pip $(VLLM)
	rm -rf $(VLLM)/wheel
	$(BIN)/pip wheel --quiet --no-deps --no-build-isolation --config-settings build-dir=$(BUILD) \
	  --wheel-dir $(VLLM)/wheel .
	$(VLLM_PIP) install --quiet --force-reinstall --no-deps $(VLLM)/wheel/turnout-*.whl
	$(VLLM_PIP) install --quiet --no-compile "$$(echo $(VLLM)/wheel/turnout-*.whl)[vllm]" \
	  vllm==$(VLLM_RELEASE)
	touch $@

lint: .venv/group-lint $(BUILD)/tests/cpp
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	cp $(BUILD)/python/_core.pyi python/turnout/
	$(BIN)/mypy
	$(BIN)/python tools/check_includes.py
	$(BIN)/clang-tidy --quiet tools/tidy_kernels.cpp -- -std=c++20 -Isrc --target=nvptx64
	@{ sed -n 's/^ *"file": "\(.*\)".*/\1/p' $(BUILD)/compile_commands.json \
	   | grep -vE '/(nanobind|_deps)/'; ls examples/cpp/*.cpp; } \
	  | xargs -n 1 -P $(JOBS) $(BIN)/clang-tidy --quiet -p $(BUILD)

format: .venv/group-lint
	@$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff format

clean:
	rm -rf .venv build

.venv/ready:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=25.1'
	touch $@

.venv/group-%: pyproject.toml .venv/ready
	$(BIN)/pip install --quiet --no-compile --group $*
	touch $@

# The package and the C++ tests share one build folder, so the library compiles once.
.venv/installed: .venv/group-build $(PACKAGE_FILES)
	@echo "Building Turnout. The first time, this takes a few minutes."
	$(BIN)/pip install --quiet --no-build-isolation --config-settings build-dir=$(BUILD) '.$(EXTRAS)'
	touch $@

# NVRTC's wheel for the driver's CUDA, if there is a driver.
EXTRAS = $(shell nvidia-smi 2>/dev/null | sed -nE 's/.*CUDA Version: (1[23])\..*/[cu\1]/p')

$(BUILD)/tests/cpp: .venv/installed
	$(BIN)/cmake -S . -B $(BUILD) -DTURNOUT_BUILD_TESTS=ON -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
	touch $@
