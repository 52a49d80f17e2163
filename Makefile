# The first `make demo` or `make test` makes the environment in .venv.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
PEER := .venv-peer
# The stand-in GPU needs a CUDA build of torch, and torchvision from PyPI loads beside no other.
SECOND := .venv-cuda
SECOND_TORCH ?= torch==2.14.1 torchvision==0.29.1
CUDA := $(if $(wildcard $(VENV)/lib/*/site-packages/torch/lib/libtorch_cuda.so),$(VENV),$(SECOND))
PYTEST := -m pytest -n 3 --dist loadfile
# What is particular to CUDA. `make test-stand-in` runs the rest of the device suite there too.
CUDA_TESTS := $(patsubst %,tests/device/test_%.py,cuda_server cuda_routes captures operations triton)
# These are about the link, the build or Python itself. CI runs them on the CPU alone.
SAME_ON_ANY_DEVICE := $(patsubst %,--ignore tests/device/test_%.py,\
	build bounds connecting parking_faults python_hazards resume sending sessions stats)
SWEEP := tests/device/test_operations.py
OLDEST_TORCH := torch==2.11.0
OLDEST := $(SECOND)/oldest
CORE_TESTS := tests/core tests/pytorch tests/server/test_executor.py \
	$(patsubst %,tests/device/test_%.py,tensors runtime failures random saving shape_rules)
REAL_PROGRAMS := tests/shim/test_real_programs.py
LLAMA := .llama
WHEELS ?= wheels
WHEELS_PYTHON ?= 3.12

.PHONY: demo test test-stand-in test-full sweep-cpu sweep-stand-in test-oldest test-gpu \
	test-libraries test-shim-programs wheels lint docs mispredicted benchmark on-stand-in \
	benchmark-host benchmark-ordinary
demo: $(VENV)/.installed
	$(BIN)/outboard run --local examples/train_gpt.py

# The tests start hundreds of programs, each of which would compile the source where that is not kept.
test: $(VENV)/.installed-dev
	$(BIN)/python -m compileall -q src
	$(BIN)/python $(PYTEST)
	$(MAKE) on-stand-in ARGS='$(PYTEST) $(CUDA_TESTS)'

test-stand-in: $(VENV)/.installed-dev
	$(MAKE) on-stand-in ARGS='$(PYTEST) tests/device tests/examples'

# The operator database takes one worker for each device, so the two run side by side at the end.
test-full: $(VENV)/.installed-dev
	TEST_FULL=1 $(BIN)/python $(PYTEST) --ignore $(SWEEP)
	TEST_FULL=1 $(MAKE) on-stand-in ARGS='$(PYTEST) tests/device tests/examples --ignore $(SWEEP)'
	$(MAKE) test-shim-programs
	TEST_FULL=1 $(MAKE) -j 2 sweep-cpu sweep-stand-in

sweep-cpu:
	$(BIN)/python -m pytest $(SWEEP)

sweep-stand-in:
	$(MAKE) on-stand-in ARGS='-m pytest $(SWEEP)'

test-oldest: $(OLDEST)/.installed
	PYTHONPATH='$(CURDIR)/$(OLDEST)' $(SECOND)/bin/python -m pytest $(CORE_TESTS)

test-gpu:
	$(PYTHON) tests/on_gpu.py --wheels '$(WHEELS)' $(PARTS)

# Only the second environment has Triton, so its values are tested here.
test-libraries: $(SECOND)/.installed-libraries
	$(SECOND)/bin/python -m pytest tests/libraries/test_libraries.py tests/device/test_triton.py

test-shim-programs: $(SECOND)/.installed-libraries $(if $(shell command -v micromamba),$(LLAMA)/.installed)
	TEST_FULL=1 TEST_DEVICE=stand-in $(SECOND)/bin/python -m pytest $(REAL_PROGRAMS)

# All that `make test-gpu` needs beside torch and NumPy, for a machine with no network.
wheels: $(VENV)/.installed
	$(BIN)/python -m pip download --dest '$(WHEELS)' --only-binary=:all: \
		--python-version $(WHEELS_PYTHON) $(patsubst %,--platform manylinux_2_%_x86_64,17 27 28) \
		detect-secrets filelock google-re2 msgspec nvidia-ml-py packaging platformdirs psutil \
		pyelftools rich typer webencodings xxhash zstandard expecttest hypothesis pytest \
		gguf

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed
	$(BIN)/python -m outboard.explain.page > docs/troubleshooting.md
	$(BIN)/python -m outboard.shim.page > docs/shim-calls.md

mispredicted: $(VENV)/.installed-dev
	TEST_FULL=1 $(BIN)/python tests/find_mispredictions.py
	TEST_FULL=1 $(MAKE) on-stand-in ARGS=tests/find_mispredictions.py
	$(BIN)/ruff format src/outboard/server/backends/mispredicted.py

benchmark: $(VENV)/.installed-dev $(PEER)/.installed
	$(BIN)/python -m pip install --quiet transformers matplotlib
	failed=0; \
	$(MAKE) benchmark-host || failed=1; \
	$(MAKE) benchmark-ordinary || failed=1; \
	$(BIN)/python benchmarks/run.py --peer-python $(PEER)/bin/python --chart docs/link.svg || failed=1; \
	for name in busy ranks leases parking cluster shim; do $(BIN)/python benchmarks/$$name.py || failed=1; done; \
	exit $$failed

benchmark-ordinary: $(SECOND)/.installed-libraries
	$(SECOND)/bin/python -m pip install --quiet matplotlib scikit-image
	$(SECOND)/bin/python benchmarks/ordinary.py --chart docs/ordinary.svg

benchmark-host: $(VENV)/.installed-dev
	$(MAKE) on-stand-in ARGS=benchmarks/host.py

# A make of its own runs this, because which Python has CUDA is known only once .venv exists.
ifeq ($(shell uname),Linux)
on-stand-in: $(CUDA)/.installed-dev
	TEST_DEVICE=stand-in $(CUDA)/bin/python $(ARGS)
else
on-stand-in:
	@echo "Skipped: the stand-in GPU needs Linux."
endif

$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "outboard needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install '$(TORCH)' --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python -m pip install '$(TORCH)' --editable '.[dev]'
	touch $@

$(SECOND)/.installed-dev: pyproject.toml
	$(PYTHON) -m venv $(SECOND)
	$(SECOND)/bin/python -m pip install $(SECOND_TORCH) --editable '.[test]'
	touch $@

$(SECOND)/.installed-libraries: $(SECOND)/.installed-dev
	$(SECOND)/bin/python -m pip install --no-compile $(SECOND_TORCH) --editable '.[libraries]'
	touch $@

# Only torch itself. It borrows NVIDIA's libraries, some gigabytes, from the second environment.
$(OLDEST)/.installed: $(SECOND)/.installed-dev
	$(SECOND)/bin/python -m pip install --upgrade --no-deps --target $(OLDEST) '$(OLDEST_TORCH)'
	touch $@

# The override lets a machine with no driver have the CUDA build.
$(LLAMA)/.installed:
	CONDA_OVERRIDE_CUDA=13.0 micromamba create --yes --quiet --prefix '$(CURDIR)/$(LLAMA)' \
		--channel conda-forge 'llama.cpp=7700=cuda130*'
	touch $@

# The peer has a package named rgpu too, so it needs an environment of its own.
$(PEER)/.installed:
	$(PYTHON) -m venv $(PEER)
	$(PEER)/bin/python -m pip install rgpu==0.1.1 numpy
	touch $@
