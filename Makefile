PYTHON ?= python3
JOBS ?= 3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: book test lint refresh lab test-gpu parity test-versions test-ecosystem sweep benchmark

book: $(READY)
	rm -rf _build
	$(BIN)/jupyter-book build . --quiet --warningiserror --keep-going
	@echo "Open file://$(CURDIR)/_build/html/index.html"

test: lint
	$(BIN)/pytest --nbval --numprocesses $(JOBS) --dist loadscope tests notebooks $(PYTEST_OPTIONS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# All notebooks, or some: make refresh NB=lost-write
refresh: $(READY)
	$(BIN)/python -m tools.refresh $(NB)

lab: $(READY)
	$(BIN)/jupyter lab notebooks

test-gpu: $(READY)
	PITFALLS_GPUS=real $(BIN)/pytest --nbval notebooks --write-record verification

parity: $(READY)
	$(BIN)/python -m tools.parity --write-record verification

# All of them, or some: make test-versions TORCH=2.11.0
test-versions: $(READY)
	JOBS=$(JOBS) $(BIN)/python -m tools.versions $(TORCH)

test-ecosystem: $(READY)
	$(BIN)/python -m tools.versions --ecosystem

sweep: $(READY)
	$(BIN)/python -m tools.sweep --write-record verification

benchmark: $(READY)
	$(BIN)/python -m benchmarks.launch
	$(BIN)/python -m benchmarks.virtual
	$(BIN)/python -m benchmarks.lookup
	$(BIN)/python -m benchmarks.check

$(READY): requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed. Try: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --requirement requirements.txt --editable .
	touch $@
