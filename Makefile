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

.PHONY: demo build test test-avx2 test-arm lint sanitize googletest clean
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
		-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
		-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc
	$(BIN)/cmake --build build-arm --parallel $(JOBS)
	qemu-aarch64 -cpu max -L /usr/aarch64-linux-gnu build-arm/jitquant_kernel_tests --gtest_brief=1
	qemu-aarch64 -cpu cortex-a72 -L /usr/aarch64-linux-gnu build-arm/jitquant_kernel_tests --gtest_brief=1 \
		--gtest_filter='Isas.*:Linear.*'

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
	rm -rf build build-arm build-sanitize python/jitquant/_C.*.so python/jitquant/libjitquant_runtime.* python/jitquant/_built_for.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml setup.py | $(BIN)/python
	$(INSTALL) "$(TORCH)" cmake ninja
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable ".[dev]"
	touch $@
