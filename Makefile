# Every target sets up what it needs: a virtual environment here, and the servers on first use.
PYTHON ?= python3
BIN := .venv/bin
PRODUCT := .venv/.product
INSTALLED := .venv/.installed
RIVALS := .venv/.rivals
# Python compiles a module at its first import, and most are never imported. It must keep the result.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/pip install --no-compile --disable-pip-version-check --constraint constraints.txt --editable

.PHONY: demo test test-containers test-browser test-compatibility test-slow test-soak test-versions lint docs chaos bench backlog soak constraints

demo: $(PRODUCT)
	$(BIN)/fanline demo $(ARGS)

# Three test processes, each with servers of its own, keep two cores busy.
test: $(INSTALLED)
	$(BIN)/pytest -q -n 3 --dist worksteal $(ARGS)

# Needs Chromium, Firefox and nginx: apt-get install chromium firefox-esr nginx-light
test-browser: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist worksteal -m browser tests/console $(ARGS)

# Needs Node and PgBouncer on PATH.
test-compatibility: $(INSTALLED)
	$(BIN)/pytest -q -n 2 -m compatibility $(ARGS)

# These mostly wait, so more run at once than there are cores. The upgrade needs git's history.
test-slow: $(INSTALLED)
	$(BIN)/pytest -q -n 4 --dist worksteal -m slow $(ARGS)

# Outages of five minutes, at default settings. It takes about ten.
test-soak: $(INSTALLED)
	$(BIN)/pytest -q -n 3 -m soak -rP --show-capture=log $(ARGS)

# The demo and the core tests on the oldest servers, for each Python in ARGS.
test-versions: $(INSTALLED)
	$(BIN)/python -m tests.compatibility.versions $(ARGS)

test-containers: $(INSTALLED)
	FANLINE_TEST_SERVERS=containers $(BIN)/pytest -q $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the manual into site/, and fails on a broken link or anchor.
docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict

chaos: $(INSTALLED)
	$(BIN)/python -m tests.chaos $(ARGS)

bench: $(RIVALS)
	@$(BIN)/python -m benchmarks.compare $(ARGS)

backlog: $(INSTALLED)
	$(BIN)/python -m benchmarks.backlog $(ARGS)

# An hour at half of the top rate. It needs tens of GB of disk.
soak: $(INSTALLED)
	$(BIN)/python -m benchmarks.soak $(ARGS)

# Pins what is installed. To upgrade, empty constraints.txt and remove .venv first.
constraints: $(RIVALS)
	$(BIN)/pip freeze --exclude-editable > constraints.txt

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fanline needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

$(PRODUCT): pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	@touch $@

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[dev]'
	@touch $@ $(PRODUCT)

$(RIVALS): $(INSTALLED)
	$(INSTALL) '.[dev,bench]'
	@touch $@
