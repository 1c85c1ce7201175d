# Each target sets up what it needs, in .venv/ and build/.
PYTHON ?= python3
TORCH ?= torch==2.13.0
WERROR ?= ON
# A compiler that reads libtorch's headers takes up to 2 GB.
JOBS ?= $(shell $(PYTHON) -c "import os; \
	print(max(1, min(os.cpu_count(), os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE') >> 31)))")

export PATH := $(CURDIR)/.venv/bin:$(PATH)
BIN := .venv/bin
INSTALL := JITQUANT_PREBUILT=1 $(BIN)/python -m pip install --quiet
PYTEST := $(BIN)/python -m pytest -q --numprocesses $(JOBS)
# The same flags for every target, so that the core is compiled once.
CONFIGURE := $(BIN)/cmake -S . -G Ninja --log-level=WARNING "-DPython_EXECUTABLE=$(CURDIR)/$(BIN)/python" \
	-DJITQUANT_PYTHON=ON -DJITQUANT_WERROR=$(WERROR)
# install replaces the file where cp would write into it, under a process that has it loaded.
PLACE_EXTENSION := install -C build/_C.*.so build/csrc/runtime/libjitquant_runtime.* python/jitquant/ && \
	rm -f python/jitquant/_built_for.txt
CONDA_CREATE = micromamba create --quiet --yes --override-channels --channel conda-forge --prefix "$(CURDIR)/$(@D)"
torch_dir = $$($(1) -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])")

.PHONY: demo build test test-avx2 test-arm test-old-torch old-torch-models runtime-wheel lint sanitize googletest clean
.NOTPARALLEL:

demo: build
	$(BIN)/jitquant demo

build: .venv/installed
	$(CONFIGURE) -B build
	$(BIN)/cmake --build build --target _C --parallel $(JOBS)
	$(PLACE_EXTENSION)

test: .venv/installed-dev googletest
	$(CONFIGURE) -B build -DJITQUANT_TESTS=ON
	$(BIN)/cmake --build build --parallel $(JOBS)
	$(PLACE_EXTENSION)
	build/tests/cpp/jitquant_tests --gtest_brief=1
	build/tests/kernels/jitquant_kernel_tests --gtest_brief=1
	$(PYTEST)

# The numeric tests again, on the kernels of an x86 CPU without VNNI, whose 16-bit sums can saturate.
# FBGEMM is capped only where it would use VNNI: on other AVX-512 CPUs, the cap makes it corrupt the heap.
CAP_FBGEMM := $(shell grep -qs avx512_vnni /proc/cpuinfo && echo FBGEMM_ENABLE_INSTRUCTIONS=AVX2)
test-avx2: .venv/installed-dev build
	$(CAP_FBGEMM) ONEDNN_MAX_CPU_ISA=AVX2 ATEN_CPU_CAPABILITY=avx2 JITQUANT_ISA=avx2 $(PYTEST) \
		tests/python/passes tests/python/pipeline tests/python/accuracy \
		tests/python/test_conformance.py tests/python/test_ondevice.py tests/python/native

# The native kernels for Arm, under qemu. On Debian, this needs g++-aarch64-linux-gnu and qemu-user.
test-arm: .venv/installed googletest
	$(BIN)/cmake -S tests/kernels -B build-arm -G Ninja --log-level=WARNING -DJITQUANT_WERROR=$(WERROR) \
		--toolchain "$(CURDIR)/cmake/aarch64-linux-gnu.cmake"
	$(BIN)/cmake --build build-arm --parallel $(JOBS)
	qemu-aarch64 -cpu max -L /usr/aarch64-linux-gnu build-arm/jitquant_kernel_tests --gtest_brief=1
	qemu-aarch64 -cpu cortex-a72 -L /usr/aarch64-linux-gnu build-arm/jitquant_kernel_tests --gtest_brief=1 \
		--gtest_filter='Isas.*:Linear.*'

# Models that the oldest torch saves are quantized here. Each old torch then runs them, with a runtime of its own.
OLD_TORCHES ?= 2.1.2 2.6.0
OLDEST_PYTHON := build-conda/torch-$(firstword $(OLD_TORCHES))/bin/python
test-old-torch: $(OLD_TORCHES:%=test-torch-%)

old-torch-models: .venv/installed-dev build build-conda/torch-$(firstword $(OLD_TORCHES))/created
	rm -rf build-old-models
	PYTHONPATH=tests/python $(OLDEST_PYTHON) tests/old_torch/save_floats.py build-old-models
	PYTHONPATH=tests/python $(BIN)/python tests/old_torch/save_results.py build-old-models

OLD_TORCH_OPTIONS = -G Ninja --log-level=WARNING "-DJITQUANT_TORCH_DIR=$(CURDIR)/build-conda/torch-$*"
test-torch-%: old-torch-models build-conda/torch-%/created
	$(BIN)/cmake -S csrc/runtime -B build-torch-$* $(OLD_TORCH_OPTIONS) -DJITQUANT_WERROR=$(WERROR)
	$(BIN)/cmake --build build-torch-$* --parallel $(JOBS)
	$(BIN)/cmake --install build-torch-$* --prefix build-torch-$*/installed
	$(BIN)/cmake -S tests/old_torch/hosts -B build-torch-$*/hosts $(OLD_TORCH_OPTIONS) \
		"-DCMAKE_PREFIX_PATH=$(CURDIR)/build-torch-$*/installed"
	$(BIN)/cmake --build build-torch-$*/hosts
	JITQUANT_MODELS=build-old-models JITQUANT_BUILD=build-torch-$* \
		build-conda/torch-$*/bin/python -m pytest -q tests/old_torch

# The runtime alone, as a wheel in dist/. It is linked against glibc 2.28, as torch's own wheels are.
MACHINE := $(shell uname -m)
CONDA_PLATFORM := linux-$(subst x86_64,64,$(MACHINE))
runtime-wheel: .venv/installed build-conda/clang/created
	$(INSTALL) auditwheel patchelf
	rm -rf build-wheel/*.whl
	CXX="$(CURDIR)/build-conda/clang/bin/$(MACHINE)-conda-linux-gnu-clang++" CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) \
		$(BIN)/python -m pip wheel --no-deps --wheel-dir build-wheel ./runtime-wheel \
		-Cbuild-dir="$(CURDIR)/build-wheel/cmake" -Ccmake.define.JITQUANT_WERROR=$(WERROR) \
		-Ccmake.define.JITQUANT_TORCH_DIR="$(call torch_dir,$(BIN)/python)"
	$(BIN)/auditwheel repair --plat manylinux_2_28_$(MACHINE) --only-plat --wheel-dir dist \
		--exclude libtorch_cpu.so --exclude libc10.so build-wheel/*.whl

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	find csrc examples tests benchmarks \( -name '*.cpp' -o -name '*.h' \) \
		-exec $(BIN)/clang-format --dry-run --Werror {} +
	$(BIN)/mypy

# The sanitized extension goes into a copy of the package. Python is not built with ASan, so the runtime is
# preloaded, and libstdc++ with it so that ASan can intercept exceptions. Python never frees all it holds.
sanitize: .venv/installed-dev googletest
	$(CONFIGURE) -B build-sanitize -DJITQUANT_TESTS=ON -DJITQUANT_SANITIZE=ON
	$(BIN)/cmake --build build-sanitize --target _C jitquant_tests jitquant_kernel_tests --parallel $(JOBS)
	build-sanitize/tests/cpp/jitquant_tests --gtest_brief=1
	build-sanitize/tests/kernels/jitquant_kernel_tests --gtest_brief=1
	rm -rf build-sanitize/python
	cp -R python build-sanitize/python
	cp build-sanitize/_C.*.so build-sanitize/csrc/runtime/libjitquant_runtime.* build-sanitize/python/jitquant/
	PYTHONPATH="$(CURDIR)/build-sanitize/python" ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(BIN)/python -m pytest -q --capture=sys tests/python/test_conformance.py tests/python/native

googletest:
	@echo '#include <gtest/gtest.h>' | $(CXX) -std=c++20 -E -x c++ - >/dev/null 2>&1 || { \
		command -v apt-get >/dev/null || { echo "The C++ tests need GoogleTest: install it first."; exit 1; }; \
		echo "Installing GoogleTest (libgtest-dev) with apt-get."; \
		sudo=$$([ "$$(id -u)" = 0 ] || echo sudo); \
		$$sudo apt-get update -qq && $$sudo apt-get install -y -qq libgtest-dev; }

clean:
	rm -rf build build-arm build-sanitize build-old-models build-torch-* build-wheel \
		python/jitquant/_C.*.so python/jitquant/libjitquant_runtime.* python/jitquant/_built_for.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml setup.py | $(BIN)/python
	$(INSTALL) "$(TORCH)" cmake ninja
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable ".[dev]"
	touch $@

build-conda/clang/created:
	$(CONDA_CREATE) clangxx_$(CONDA_PLATFORM)=19 sysroot_$(CONDA_PLATFORM)=2.28
	touch $@

.PRECIOUS: build-conda/torch-%/created
build-conda/torch-%/created:
	$(CONDA_CREATE) python=3.11 'pytorch=$*=cpu_mkl*' 'numpy<2' pytest
	touch $@
