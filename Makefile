PYTHON ?= python3
VENV ?= .venv
KERNEL := jaxgmm/core/kernel
KERNEL_SOURCES := $(wildcard $(KERNEL)/*.h $(KERNEL)/*.cc)
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(KERNEL_SOURCES)

.PHONY: demo test lint docs bench models check-gpu test-neon test-wide

demo: $(VENV)/installed
	$(VENV)/bin/jaxgmm evaluate

test: $(VENV)/installed-dev
	$(VENV)/bin/pytest -q -n 2

lint: $(VENV)/installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# From scratch, since a cached page would hide its warnings and a removed name would keep its page.
docs: $(VENV)/installed-dev
	rm -rf build/site build/doctrees docs/api/generated
	$(VENV)/bin/sphinx-build --quiet --fail-on-warning --doctree-dir build/doctrees docs build/site

# FRAMES adds real speech, from benchmarks/frames.py. ONLY names the groups to run, or is empty for all.
ONLY ?= steps predictions compiled
bench: $(VENV)/installed-dev
	mkdir -p build
	$(VENV)/bin/python benchmarks/speed.py run --json build/bench.json $(ONLY:%=--only %) $(FRAMES:%=--frames %)

# The packaged VAD and background. SPEECH lists folders of speakers, and SOUNDS is a folder of other sounds.
models: $(VENV)/installed-dev
	$(VENV)/bin/python scripts/train_vad.py jaxgmm/speakers/data/vad.safetensors $(SPEECH) --sounds $(SOUNDS)
	$(VENV)/bin/jaxgmm background jaxgmm/speakers/data/background.safetensors $(SPEECH) --noise $(SOUNDS)

# Compiles for an H100 without one. The compiler, for Linux, takes about 700 MB of build/cuda.
check-gpu: build/cuda/installed
	JAX_PLATFORMS=cpu PYTHONPATH=build/cuda \
	XLA_FLAGS="--xla_gpu_cuda_data_dir=build/cuda/nvidia/cu13 --xla_gpu_autotune_level=0" \
	$(VENV)/bin/python scripts/check_gpu.py $(OPTIONS)

build/cuda/installed: JAXLIB = $(shell $(VENV)/bin/python -c "import jaxlib; print(jaxlib.__version__)")
build/cuda/installed: $(VENV)/installed
	$(VENV)/bin/python -m pip install --quiet --no-deps --upgrade --target build/cuda \
	  jax-cuda13-plugin==$(JAXLIB) jax-cuda13-pjrt==$(JAXLIB) "nvidia-cuda-nvcc==13.*" "nvidia-nvvm==13.*"
	touch $@

# These test builds of the kernel that this Python cannot load. The first needs Debian's g++-aarch64-linux-gnu
# and qemu-user. The second has AVX-512's width and blocks, in ordinary instructions and under the sanitisers.
test-neon: EMULATOR := qemu-aarch64
test-neon test-wide: test-%: build/runner-% $(VENV)/installed-dev
	JAXGMM_KERNEL_RUNNER="$(EMULATOR) $<" $(VENV)/bin/pytest -q tests/core/test_kernel.py

build/runner-neon: COMPILE := aarch64-linux-gnu-g++ -O3 -static
build/runner-wide: COMPILE := $(CXX) -O1 -DAS_WIDE_AS_AVX512 -fsanitize=address,undefined -fno-sanitize-recover=all
build/runner-%: tests/core/kernel_runner.cc $(KERNEL_SOURCES)
	mkdir -p build
	$(COMPILE) -std=c++17 -ffp-contract=fast -fno-math-errno -Wno-psabi -pthread -I$(KERNEL) $< $(KERNEL)/jobs.cc -o $@

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(BUILD_INPUTS) | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable .
	touch $@

$(VENV)/installed-dev: $(BUILD_INPUTS) | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/installed
