# Every target sets up what it needs in .venv.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP_BUILD := PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pip install --quiet --no-build-isolation
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
BUILT_FROM := CMakeLists.txt pyproject.toml \
  $(shell find device_sdk/include device_sdk/native device_sdk/host/bridge.h plugins templates \
    framework_core/bridges/onnxruntime/native -type f -not -path '*/__pycache__/*' -not -path '*/build/*')
C_FILES = $(shell git ls-files '*.c' '*.cpp' '*.h' '*.cl')

.PHONY: demo install test test-all test-heavy lint format benchmark clean

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { echo \
	  "$(PYTHON) is not Python 3.11 or later. Name one: make demo PYTHON=python3.12" >&2; false; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILT_FROM) | $(BIN)/pip
	$(BIN)/pip install --quiet --upgrade 'pip>=24' 'scikit-build-core>=0.10' cmake ninja
	$(PIP_BUILD) --config-settings=cmake.define.DSDK_WERROR=$(if $(CI),ON,OFF) --editable '.[dev]'
	touch $@

# Without a network the demo goes on, and a GPU's driver serves the tests as well.
$(VENV)/.pocl: | $(VENV)/.installed
	$(BIN)/device-sdk install-pocl && touch $@ || echo "Going on without PoCL."

$(VENV)/.peers: | $(VENV)/.installed
	$(BIN)/pip install --quiet --no-compile torch==2.13.0 tinygrad==0.14.0 transformers==5.27.1 \
	  paddlepaddle==3.3.1 onnxruntime-genai onnx-ir expecttest scikit-learn threadpoolctl \
	  accelerate==1.16.0 kernels==0.19.3 lightning==2.6.6 sentence-transformers==6.3.0 rapidocr==3.10.0
	touch $@

# The PyTorch bridge is also tested with this release, which only those tests have on their path.
$(VENV)/.second-torch: | $(VENV)/.installed
	$(BIN)/pip install --quiet --no-compile --no-cache-dir --upgrade --target $(VENV)/second-torch \
	  torch==2.14.1
	touch $@

# Its dependencies would bring its telemetry package.
$(VENV)/.openvino: | $(VENV)/.installed
	$(BIN)/pip install --quiet --no-deps openvino
	touch $@

install: $(VENV)/.installed

demo: install $(VENV)/.pocl
	rm -rf build/demo
	$(BIN)/device-sdk new demo_npu --output-dir build/demo
	$(PIP_BUILD) ./build/demo/demo_npu
	$(BIN)/device-sdk list
	$(BIN)/device-sdk check demo_npu
	$(BIN)/python examples/port_a_model.py --device demo_npu --folder build/demo/model

test: install $(VENV)/.pocl
	$(PYTEST)

# With TEST_SAMPLE=1 each heavy job runs a seeded sample of itself.
test-all: test test-heavy

test-heavy: install $(VENV)/.pocl $(VENV)/.peers $(VENV)/.second-torch $(VENV)/.openvino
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

benchmark: install $(VENV)/.pocl $(VENV)/.peers $(VENV)/.openvino
	$(BIN)/python benchmarks/run.py

clean:
	rm -rf build dist $(VENV)
