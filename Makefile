PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-oldest lint format bench peers memcheck bundle

demo: $(VENV)/.tensorflow
	$(BIN)/python scripts/demo.py

test: $(VENV)/.dev
	TVM_SPARSE_CACHE_DIR=$(CURDIR)/build/cache $(BIN)/python -m pytest -q -n auto --dist worksteal

# The tests of compiling, saving and calling, with the oldest TensorFlow and NumPy that we support.
test-oldest: .venv-oldest/.ready
	.venv-oldest/bin/python -m pytest -q $(addprefix python/tests/test_,keras_model.py runtime.py memory.py)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/python scripts/operator_table.py

# Each table replaces its section of docs/benchmarks.md.
bench: export TVM_SPARSE_PUBLISH = 1
bench: $(VENV)/.dev
	$(BIN)/python scripts/bench_operators.py
	$(BIN)/python scripts/bench_family.py
	$(BIN)/python scripts/bench_kernels.py
	$(BIN)/python scripts/bench_scale.py
	$(BIN)/python scripts/bench_compile.py
	$(BIN)/python scripts/bench_interfaces.py
	$(BIN)/python scripts/bench_inputs.py
	$(BIN)/python scripts/bench_tables.py
	$(BIN)/python scripts/bench_server.py
	$(BIN)/python scripts/bench_wasm.py
	$(BIN)/python scripts/bench_models.py sequences --no-peers
	$(BIN)/python scripts/bench_models.py sparse --no-peers
	$(BIN)/python scripts/bench_models.py zoo --chart docs/speedup.svg

# Needs Valgrind and x86-64.
memcheck: $(VENV)/.dev
	$(BIN)/python scripts/check_memory.py

# For a machine with a GPU of this architecture, and with this Python. See docs/cuda.md.
GPU ?= sm_90
bundle: $(VENV)/.dev
	mkdir -p build
	TVM_SPARSE_CACHE_DIR=$(CURDIR)/build/cache $(BIN)/python scripts/pack_bundle.py build/bundle.tar.xz \
		--target $(GPU) $(if $(GPU_PYTHON),--python $(GPU_PYTHON))

# Optional. With these installed, `make bench` times the other engines too.
peers:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install -r scripts/requirements-peers.txt
	.venv-peers/bin/pip uninstall -y openvino-telemetry
	$(PYTHON) -m venv .venv-tfjs
	.venv-tfjs/bin/pip install tensorflowjs==4.22.0
	npm install --prefix .venv-tfjs @tensorflow/tfjs@4.22.0 @tensorflow/tfjs-backend-wasm@4.22.0

.venv-oldest/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install -q -e '.[tensorflow]' 'tensorflow-cpu==2.15.0' 'numpy==1.26.0' \
		hypothesis pytest 'scipy<1.13'
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.tensorflow: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[tensorflow]'
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[dev]'
	@# For feature columns, and Serving's client. Their requirements would put tensorflow on top of tensorflow-cpu.
	$(BIN)/pip install -q --no-deps 'tf-keras==2.22.*' 'tensorflow-serving-api==2.21.*'
	touch $@
