PYTHON ?= python3
JOBS ?= 4
BIN := .venv/bin
READY := .venv/.installed
UNFINISHED := .venv/.unfinished
PYTEST := $(BIN)/pytest --nbval --numprocesses $(JOBS) --dist loadscope tests notebooks --ignore=tests/ecosystem
# Where PYTHONDONTWRITEBYTECODE is set, each of the tests' many processes would compile the library again.
COMPILE := $(BIN)/python -m compileall -q src tools

.PHONY: book test test-slow test-changed lint refresh lab test-two-nodes test-findings test-gpu test-one-gpu test-records parity test-versions test-ecosystem sweep fit-accuracy fit-speed benchmark

book: $(READY)
	rm -rf _build
	$(BIN)/jupyter-book build . --quiet --warningiserror --keep-going
	@echo "Open file://$(CURDIR)/_build/html/index.html"

test: lint
	$(COMPILE)
	$(PYTEST) -m "not slow" $(PYTEST_OPTIONS)

test-slow: $(READY)
	$(COMPILE)
	$(PYTEST) -m slow $(PYTEST_OPTIONS)

# What is not committed yet, or all since a commit: make test-changed SINCE=main
test-changed: lint
	$(BIN)/python -m tools.changed --jobs $(JOBS) $(SINCE)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports --no-cache --no-logo

# All notebooks, or some: make refresh NB=lost-write
refresh: $(READY)
	$(BIN)/python -m tools.refresh $(NB)

lab: $(READY)
	$(BIN)/python -m tools.lab

# All chapters, or some: make test-two-nodes NB=mean-of-means
test-two-nodes: $(READY)
	$(BIN)/python -m tools.two_nodes --jobs $(JOBS) $(NB)

# All the chapters that `pitfalls check` has a rule for, or some: make test-findings NB=mean-of-means
test-findings: $(READY)
	$(BIN)/python -m tools.check_chapters $(NB)

test-gpu: $(READY)
	PITFALLS_GPUS=real $(BIN)/pytest --nbval notebooks --write-record verification

# Ten minutes of it, then the next ten: make test-one-gpu CONTINUE=1. A share or a stage: PART=1/2, STAGE=peaks
test-one-gpu: $(READY)
	$(BIN)/python -m tools.one_gpu --write-record verification $(if $(PART),--part $(PART)) \
		$(if $(STAGE),--stage $(STAGE)) $(if $(LIMIT),--limit $(LIMIT)) $(if $(CONTINUE),--continue verification)

test-records: $(READY)
	PITFALLS_RECORDS=all $(BIN)/pytest -rs --numprocesses $(JOBS) tests/hardware/test_records.py

parity: $(READY)
	$(BIN)/python -m tools.parity --write-record verification

# All of them, or some: make test-versions TORCH=2.11.0
test-versions: $(READY)
	JOBS=$(JOBS) $(BIN)/python -m tools.versions $(TORCH)

test-ecosystem: $(READY)
	$(BIN)/python -m tools.versions --ecosystem

sweep: $(READY)
	$(BIN)/python -m tools.sweep --write-record verification

# All the published runs, or some: make fit-accuracy RUNS=tiny-ddp
fit-accuracy: $(READY)
	$(BIN)/python -m benchmarks.fit_accuracy --write-record verification $(RUNS)

fit-speed: $(READY)
	$(BIN)/python -m benchmarks.fit_speed --write-record verification

benchmark: $(READY)
	$(BIN)/python -m benchmarks.launch
	$(BIN)/python -m benchmarks.virtual
	$(BIN)/python -m benchmarks.watching
	$(BIN)/python -m benchmarks.lookup
	$(BIN)/python -m benchmarks.dumps
	$(BIN)/python -m benchmarks.check
	$(BIN)/python -m benchmarks.job_check
	$(BIN)/python -m benchmarks.accuracy

$(READY): requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed. Try: make PYTHON=python3.11")'
	@# What an interrupted first attempt left may be broken in any way. An environment of your own is kept.
	@test ! -e $(UNFINISHED) || rm -rf .venv
	@test -e .venv || { mkdir .venv && touch $(UNFINISHED); }
	$(BIN)/python -m pip --version >/dev/null 2>&1 || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --requirement requirements.txt --editable .
	@rm -f $(UNFINISHED)
	touch $@
