PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
TOOLS := $(CURDIR)/.tools
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

export PYTHON
export ORT_DISABLE_TELEMETRY := 1
export PATH := $(PATH):$(TOOLS)/bin

.PHONY: demo quick test lint format test-models test-operators test-zoo test-compose
.PHONY: chaos bench stubs constraints tools

demo: $(VENV)/.server
	$(BIN)/python examples/demo.py

QUICK := tests/client/snapshot tests/client/submit/test_mistakes.py tests/service/api/test_jobs.py \
	$(addprefix tests/service/pipeline/test_,axes.py reuse.py validation.py)
quick: $(VENV)/.dev
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadgroup -k 'not postgresql' $(QUICK)

test: lint tools
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix --select I .
	$(BIN)/ruff format .

# The slow tests: pretrained models, one of over 2 GB, and 1,000 exports.
# timm gets a folder of its own, since its torchvision need not match the environment's torch.
test-models: $(VENV)/.dev
	[ -d $(TOOLS)/timm ] || $(BIN)/pip install --quiet --no-deps --target $(TOOLS)/timm \
		timm==1.0.31 torchvision==0.28.0
	$(BIN)/pytest -m 'models or large' tests/service

# PyTorch's own operator samples, through the whole pipeline.
test-operators: $(VENV)/.dev
	$(BIN)/pytest -m operators --capture no tests/service/pipeline/operators

# torchvision's operators load only beside the torch that they were built for, so the detectors,
# PyG and fastai get an environment of their own (6 GB).
test-zoo: .venv-zoo/.installed
	.venv-zoo/bin/pytest -m zoo tests/zoo

test-compose: $(VENV)/.dev
	$(BIN)/pytest -m compose tests/compose

JOBS ?= 200
SEED ?= 1
chaos: $(VENV)/.dev tools
	$(BIN)/python -m tests.chaos --jobs $(JOBS) --seed $(SEED)

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

stubs:
	scripts/generate-stubs

constraints: $(VENV)/.dev
	{ head -n 1 constraints.txt; $(BIN)/pip freeze --exclude-editable | sed 's/+.*//'; } >constraints.new
	mv constraints.new constraints.txt

tools:
	@scripts/fetch-tools $(TOOLS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.server $(VENV)/.dev: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[$*]'
	touch $@

.venv-zoo/.installed: pyproject.toml constraints.txt tests/zoo/requirements.txt
	$(PYTHON) -m venv .venv-zoo
	grep -v -E '^(torch|sympy|fsspec|networkx|filelock)==' constraints.txt >.venv-zoo/constraints.txt
	.venv-zoo/bin/pip install --quiet --constraint .venv-zoo/constraints.txt \
		--requirement tests/zoo/requirements.txt --editable '.[server]'
	touch $@
