# Each target sets up .venv first. Grain, array-record and dm-tree have no builds for Python 3.15 yet.
PYTHON ?= python3.14
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --disable-pip-version-check -c constraints.txt

.PHONY: demo test pytest test-slow lint install benchmark pins

demo: .venv/installed
	$(BIN)/mir demo

install: .venv/installed

test: lint pytest

pytest: .venv/installed-dev
	$(BIN)/pytest -n 2

test-slow: .venv/installed-dev
	$(BIN)/pytest -n 2 -m slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/installed-dev
	$(BIN)/python -m benchmarks

# Needs uv.
pins:
	uv pip compile --quiet --universal --python-version 3.14 --no-header --no-annotate --upgrade \
		--extra dev --extra reference pyproject.toml -o constraints.txt

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14))' || \
		{ echo "mir-jax needs Python 3.14. Name one with: make PYTHON=..."; exit 2; }
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e '.[dev,reference]'
	touch $@ .venv/installed
