PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# The workers share their cores, so idle threads must not spin.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -n 2
EXECUTE := $(BIN)/jupyter nbconvert --to notebook --execute --ExecutePreprocessor.record_timing=False

.PHONY: demo test test-versions test-sweeps test-builds test-arm kernel-diff fuzz conformance gpu gpu-audit lint bench tutorials tutorials-update

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

# For example: make test ARGS="-k softmax"
test: $(INSTALLED)
	$(PYTEST) $(ARGS)

# The tests on the oldest and on the newest torch and Python. For one of them: make test-versions ENDS=newest
VERSIONS ?= build/versions
ENDS ?= oldest newest
PYTHON_oldest := 3.11
TORCH_oldest := 2.11
PYTHON_newest := 3.14
TORCH_newest := 2.14
test-versions: $(ENDS:%=$(VERSIONS)/%/.installed)
	status=0; for end in $(ENDS); do \
	  PYTHONPATH=$(CURDIR) OMP_WAIT_POLICY=PASSIVE $(VERSIONS)/$$end/bin/python -m pytest -n 2 $(ARGS) || status=1; \
	done; exit $$status

# If there is no such Python on PATH, micromamba fetches it.
$(VERSIONS)/%/.installed: pyproject.toml
	test -x $(@D)/bin/pip || python$(PYTHON_$*) -m venv $(@D) \
	  || micromamba create --yes --prefix $(abspath $(@D)) --channel conda-forge python=$(PYTHON_$*) python-gil pip
	$(@D)/bin/python -m pip install --disable-pip-version-check --no-compile "torch==$(TORCH_$*).*" --editable ".[models,dev]"
	touch $@

# The long tests that `test` leaves out.
test-sweeps: $(INSTALLED) build/extras
	PYTHONPATH=build/extras $(PYTEST) -m sweep $(ARGS)

# Kept out of .venv, where transformers would import torchao into every test. ziglang brings Clang 22.
build/extras: | $(INSTALLED)
	$(BIN)/python -m pip install --disable-pip-version-check --no-deps --target $@ torchao ziglang

# A few models on ARM, under emulation. It needs micromamba, qemu-user and g++-aarch64-linux-gnu.
test-arm: $(INSTALLED)
	tools/emulate_arm.sh $(BIN)/python

# Builds every Triton kernel of the op and fusion tests for a GPU, where `test` builds a sample.
test-builds: $(INSTALLED)
	$(PYTEST) -k triton --builds=all $(ARGS)

# The IR and source of some fixed programs, against a commit's. For example: make kernel-diff ARGS="--base HEAD~3"
kernel-diff: $(INSTALLED)
	$(BIN)/python tools/kernel_diff.py $(ARGS)

# A random program for each seed of a range. For example: make fuzz ARGS="--first 5000 --count 200"
fuzz: $(INSTALLED)
	OMP_WAIT_POLICY=PASSIVE FUSELINE_CACHE_DIR=$(CURDIR)/build/fuzz $(BIN)/python tests/support/fuzz.py --jobs 2 $(ARGS)

# Every sample of PyTorch's catalogues, which takes hours, and resumes. For example: make conformance ARGS="--samples 2"
conformance: $(INSTALLED)
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m conformance --jobs 2 --write docs/coverage.md $(ARGS)

# All that needs a GPU, in 9 minutes. It installs nothing: without .venv it uses the Python that is there.
gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu $(ARGS) --stages doctor benchmarks tests

# Builds and checks the GPU's kernels, with no GPU. For example: make gpu-audit ARGS="bert --gpu sm_90"
gpu-audit: $(INSTALLED)
	$(BIN)/python -m benchmarks.gpu $(ARGS) --audit

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For example: make bench ARGS="fusions bert_base". SUITE may name everyday, generation, serving, startup or optimizers.
PEERS_everyday := models
PEERS_generation := generation-peers
bench: $(INSTALLED)
	$(BIN)/python -m pip install --disable-pip-version-check --quiet --editable ".[$(or $(PEERS_$(SUITE)),peers)]"
	$(BIN)/python -m benchmarks$(SUITE:%=.%) $(ARGS)

# Runs the notebooks, and fails on an error in any cell.
tutorials: $(INSTALLED)
	$(EXECUTE) --output-dir build/tutorials tutorials/*.ipynb

# From an empty cache, as a new reader would run them.
tutorials-update: $(INSTALLED)
	rm -rf build/tutorials-cache
	FUSELINE_CACHE_DIR=$(CURDIR)/build/tutorials-cache $(EXECUTE) --inplace tutorials/*.ipynb

$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --disable-pip-version-check --editable ".[tutorials,dev]"
	touch $@
