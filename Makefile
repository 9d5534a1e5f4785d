# Each target but `gpu` sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-long test-models test-sizes test-torch-2.11 test-triton-3.6 test-ptx lint bench samples samples-torch fuzz fuzz-cpu fuzz-interpret fuzz-ptx fuzz-torch gpu

demo: $(VENV)/with-base
	$(BIN)/python examples/demo.py

PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -q -n auto --dist worksteal
test: lint
	$(PYTEST) -m "not long"

test-long: $(VENV)/with-test
	$(PYTEST) -m long

# Whole models through torch.compile. It downloads SmolLM2-135M.
test-models: $(VENV)/with-test
	$(PYTEST) -m models -rP --maxprocesses 2

# The untuned kernels of three language models, compiled for two GPUs and held to their targets.
test-sizes: $(VENV)/with-test
	$(PYTEST) -m sizes

# The oldest torch that tdsl supports. It brings its own triton and CUDA libraries, and so has its own venv.
test-torch-2.11: $(VENV)/torch-2.11/ready
	OMP_WAIT_POLICY=PASSIVE $(<D)/bin/python -m pytest -q -n auto --dist worksteal tests/bridge

$(VENV)/torch-2.11/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet "torch==2.11.*" --editable ".[test]"
	touch $@

# The oldest triton that tdsl supports, in front of the installed one.
test-triton-3.6: export PYTHONPATH := $(abspath $(VENV)/triton-3.6)
test-triton-3.6: $(VENV)/with-test $(VENV)/triton-3.6
	$(BIN)/python -c "import triton; assert triton.__version__.startswith('3.6.'), triton.__version__"
	$(BIN)/python -m pytest -q -n auto --dist worksteal \
		tests/codegen/test_triton.py tests/runtime/test_triton_backend.py tests/function/test_export.py \
		tests/test_regressions.py tests/runtime/test_on_gpu.py tests/runtime/test_ptx.py

# Every test that a GPU would run, on the emulator, with the installed triton and with the oldest.
ON_EMULATOR := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --dist worksteal --gpu
test-ptx: $(VENV)/with-test $(VENV)/triton-3.6
	$(ON_EMULATOR) cuda:90
	$(ON_EMULATOR) cuda:80 -m "not slow"
	PYTHONPATH=$(abspath $(VENV)/triton-3.6) $(ON_EMULATOR) cuda:90
	PYTHONPATH=$(abspath $(VENV)/triton-3.6) $(ON_EMULATOR) cuda:80 -m "not slow"

lint: $(VENV)/with-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/with-bench
	$(BIN)/python -m benchmarks.whole_models
	$(BIN)/python -m benchmarks.decoding
	$(BIN)/python -m benchmarks.run --json benchmarks/figures.json --plot benchmarks/figures.png
	$(BIN)/python -m benchmarks.run --rows cliffs --dtypes float32
	$(BIN)/python -m benchmarks.operators
	$(BIN)/python -m benchmarks.costs
	$(BIN)/python -m benchmarks.first_calls
	$(BIN)/python -m benchmarks.sorting
	$(BIN)/python -m benchmarks.per_sample

# PyTorch's operator samples, against each function that has a twin there. ARGS=--help lists the options.
samples: $(VENV)/with-test
	PYTHONPATH=tests:$$PYTHONPATH $(BIN)/python -m samples $(ARGS)

# The same samples through torch.compile(backend="tdsl"), against eager. Without ARGS, it draws three of each.
samples-torch: $(VENV)/with-test
	PYTHONPATH=tests:$$PYTHONPATH OMP_NUM_THREADS=1 $(BIN)/python -m samples.through_torch $(or $(ARGS),--most 3)

# Runs with different seeds have different programs, so their counts add up. `make -j` runs the parts side by side.
SEED ?= 0
CPU_PROGRAMS ?= 10000
TRITON_PROGRAMS ?= 2000
PTX_PROGRAMS ?= 500
TORCH_PROGRAMS ?= 300
fuzz: fuzz-cpu fuzz-interpret fuzz-ptx fuzz-torch

# In halves, which keeps two cores busy to the end.
fuzz-cpu: fuzz-cpu-1 fuzz-cpu-2
fuzz-cpu-%: $(VENV)/with-base
	OMP_WAIT_POLICY=PASSIVE \
		$(BIN)/tdsl check --backend cpu --examples $$((($(CPU_PROGRAMS) + 1) / 2)) --seed $(SEED)0$*
fuzz-interpret: fuzz-interpret-3 fuzz-interpret-4
fuzz-interpret-%: $(VENV)/with-base
	OMP_NUM_THREADS=1 \
		$(BIN)/tdsl check --backend interpret --examples $$((($(TRITON_PROGRAMS) + 1) / 2)) --seed $(SEED)0$*

# Each target gets PTX_PROGRAMS of its own.
fuzz-ptx: fuzz-ptx-90 fuzz-ptx-80
fuzz-ptx-%: $(VENV)/with-base
	PYTHONPATH=tests/emulator/site:$$PYTHONPATH EMULATED_GPU=cuda:$* OMP_NUM_THREADS=1 \
		$(BIN)/tdsl check --backend triton --examples $(PTX_PROGRAMS) --seed $(SEED)$*

# Programs in torch, through the back end and from_torch.
fuzz-torch: $(VENV)/with-test
	PYTHONPATH=tests:$$PYTHONPATH OMP_NUM_THREADS=1 \
		$(BIN)/python -m samples.torch_programs --examples $(TORCH_PROGRAMS) --seed $(SEED)00000 $(ARGS)

# Uses the Python on the path as it is: it installs and downloads nothing.
gpu:
	$(PYTHON) -m benchmarks.gpu $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/triton-3.6: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@ "triton==3.6.*"

$(VENV)/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable "$(if $(filter base,$*),.,.[$*])"
	touch $@
