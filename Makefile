# Every target sets up what it needs in .venv.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
BUILT_FROM := CMakeLists.txt pyproject.toml \
  $(shell find device_sdk/include device_sdk/native device_sdk/bridging/bridge.h plugins templates -type f \
    -not -path '*/__pycache__/*' -not -path '*/build/*')
C_FILES = $(shell git ls-files '*.c' '*.cpp' '*.h' '*.cl')

.PHONY: demo install test test-all test-heavy lint format benchmark clean

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILT_FROM) | $(BIN)/python
	$(BIN)/pip install --quiet --upgrade 'pip>=24' 'scikit-build-core>=0.10' cmake ninja
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pip install --quiet --no-build-isolation \
	  --config-settings=cmake.define.DSDK_WERROR=$(if $(CI),ON,OFF) --editable '.[dev]'
	touch $@

$(VENV)/.pocl: | $(VENV)/.installed
	$(BIN)/device-sdk install-pocl
	touch $@

$(VENV)/.peers: | $(VENV)/.installed
	$(BIN)/pip install --quiet --no-compile torch==2.13.0 tinygrad==0.14.0 transformers==5.27.1 \
	  paddlepaddle==3.3.1 expecttest scikit-learn threadpoolctl
	touch $@

install: $(VENV)/.installed

demo: install
	rm -rf build/demo
	$(BIN)/device-sdk new demo_npu --output-dir build/demo
	$(BIN)/pip install --quiet ./build/demo/demo_npu
	$(BIN)/device-sdk list
	$(BIN)/device-sdk check demo_npu

test: install $(VENV)/.pocl
	$(PYTEST)

# With TEST_SAMPLE=1 each heavy job runs a seeded sample of itself.
test-all: test test-heavy

test-heavy: install $(VENV)/.pocl $(VENV)/.peers
	$(PYTEST) -m heavy --durations=20

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)

format: install
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(C_FILES)

benchmark: install $(VENV)/.pocl $(VENV)/.peers
	$(BIN)/python benchmarks/run.py

clean:
	rm -rf build dist $(VENV)
