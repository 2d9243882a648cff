# Every target creates the environment and builds what it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
CUDA_VENV := .venv-cuda
SIDE_BY_SIDE := -n logical --maxprocesses 4 --dist worksteal
CXX_FILES = $(shell find csrc tests benchmarks -name '*.h' -o -name '*.cpp')

.PHONY: demo test test-slow sanitize bench sweep growth build lint format docs check-kernels check-cuda check-apple check-arm check-install gpu-report clean

# Beside an NVIDIA GPU the demo takes the environment whose torch is a CUDA build.
DEMO_VENV := $(shell nvidia-smi -L 2>/dev/null | grep -q GPU && echo $(CUDA_VENV) || echo $(VENV))

# It builds the CPU kernels for this machine's instruction set alone, and `make test` adds the others.
demo: $(DEMO_VENV)/.installed
	BROTENSOR_NATIVE=1 $(DEMO_VENV)/bin/python brotensor_torch/_build/run.py
	PYTHONPATH="$(CURDIR)" $(DEMO_VENV)/bin/python examples/demo.py

# Idle OpenMP threads must not spin, as they would take the other processes' cores.
test: build
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -q $(SIDE_BY_SIDE) $(ARGS)

test-slow: build
	$(BIN)/python -m pytest -q -m slow $(ARGS)

# The op table under GCC's AddressSanitizer and UBSan, in a library of its own. Python and torch are not instrumented,
# so the runtime is loaded first, with the C++ library whose exceptions it intercepts.
sanitize: export BROTENSOR_SANITIZE = 1
sanitize: export BROTENSOR_WERROR = 0
sanitize: build
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 OMP_WAIT_POLICY=PASSIVE \
	$(BIN)/python -m pytest -q --capture=sys $(SIDE_BY_SIDE) \
	tests/table/test_values.py tests/table/test_refusals.py tests/table/test_properties.py $(ARGS)

# make bench ARGS="linear --json out.json"
bench: build
	$(BIN)/python -m benchmarks $(ARGS)

sweep growth: build
	$(BIN)/python -m benchmarks.$@ $(ARGS)

build: $(VENV)/.installed
	BROTENSOR_NATIVE=0 BROTENSOR_EMULATOR=1 $(BIN)/python brotensor_torch/_build/run.py

lint: $(VENV)/.linters
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/mypy

format: $(VENV)/.linters
	$(BIN)/ruff format -q .
	$(BIN)/ruff check -q --fix-only .
	@$(BIN)/clang-format -i $(CXX_FILES)

docs: build
	$(BIN)/python -m tools.support_matrix
	$(BIN)/python -m tools.op_reference
	$(BIN)/python -m tools.performance
	$(BIN)/python -m tools.charts

# Every GPU kernel through nvcc and the Metal checks, and the hot ones against their budgets. Needs nvcc and clang, and no GPU.
check-kernels: build $(VENV)/.disassembler
	$(BIN)/python -m pytest -q $(SIDE_BY_SIDE) -m compilers $(ARGS)

check-cuda: $(CUDA_VENV)/.installed
	BROTENSOR_CUDA=1 BROTENSOR_WERROR=1 $(CUDA_VENV)/bin/python brotensor_torch/_build/run.py
	$(CUDA_VENV)/bin/python -m tools.check_cuda
	$(CUDA_VENV)/bin/python -m pytest -q --noconftest tests/beside_torchvision.py

# Every C++ file through clang for Apple silicon, with no Mac.
check-apple: $(VENV)/.linters
	$(BIN)/python -m tools.check_apple

# The CPU kernels, cross-compiled for aarch64 and run under qemu. Needs g++-aarch64-linux-gnu and qemu-user.
check-arm: build
	$(BIN)/python -m tools.check_arm $(ARGS)

# A wheel, an sdist and a git URL, each in a new environment, and then a torch upgrade.
check-install:
	$(PYTHON) -m tools.check_install $(ARGS)

# With the torch that $(PYTHON) already has, and no network.
gpu-report:
	$(PYTHON) -m tools.gpu_report $(ARGS)

clean:
	rm -rf build brotensor_torch/_lib gpu-report

# The checkout goes on the environment's path, which is all that an editable install would do. So do the examples, for the benchmarks.
$(VENV)/.installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) -r requirements.txt
	$(BIN)/python -c "import os, pathlib, site; pathlib.Path(site.getsitepackages()[0], 'brotensor_torch.pth').write_text(os.getcwd() + os.linesep + os.path.abspath('examples'))"
	touch $@

$(VENV)/.linters: $(VENV)/.installed
	$(PIP) ruff==0.17.8 clang-format==23.1.5 mypy==2.5.0 ziglang==0.17.1
	touch $@

$(VENV)/.disassembler: $(VENV)/.installed
	$(PIP) 'nvidia-cuda-nvdisasm==13.*'
	touch $@

# It has an nvcc of its own, for a machine that has only the driver.
$(CUDA_VENV)/.installed: Makefile
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/python -m pip install --quiet torch==2.14.1 torchvision==0.29.1 numpy ninja pytest tqdm 'setuptools>=70.1' \
		'transformers==5.27.*' 'cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]'
	touch $@
