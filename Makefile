PYTHON ?= python3
BIN := .venv/bin
# The oldest open_clip that pyproject.toml admits. The newest is in .venv itself.
OLDEST_OPEN_CLIP := 3.3.0

.PHONY: demo test test-gpu test-plain test-lowest

# The shell reads DATA from the environment, so any folder name is safe.
override DATA := $(value DATA)
export DATA
demo: .venv/installed
	$(BIN)/csvpt demo --card demo-card.html $${DATA:+--data "$$DATA"}

test: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=.venv/oldest $(BIN)/pytest -q tests/test_equations.py tests/test_backbones.py tests/test_text.py -k 'not siglip'
	$(BIN)/pytest -q --numprocesses logical --maxprocesses 4 --dist loadfile --no-loadscope-reorder

# It installs nothing from the network. docs/gpu.md explains WHEELS, RECORD and SIMULATED.
test-gpu: PYTHON := $(if $(filter file,$(origin PYTHON)),$(firstword $(wildcard $(BIN)/python) python3),$(PYTHON))
test-gpu:
	$(PYTHON) tests/gpu_suite.py $${WHEELS:+--wheels "$$WHEELS"} $${RECORD:+--record "$$RECORD"} \
		$${SIMULATED:+--simulated}

# A new user's install: no extras, in an empty environment. The test extras hold libraries back.
# It builds from a copy, so that it can run while `test` builds in this folder.
test-plain:
	rm -rf .venv-plain
	$(PYTHON) -m venv .venv-plain
	mkdir .venv-plain/source
	cp -R domainbed_csvpt domainbed_csvpt.pth domainbed_csvpt.start pyproject.toml setup.py \
		MANIFEST.in README.md LICENSE .venv-plain/source
	.venv-plain/bin/pip install --quiet --no-compile .venv-plain/source
	.venv-plain/bin/python -I tests/plain_install.py
	rm -rf .venv-plain

# The tests, on the lowest version of every library that pyproject.toml admits. It is no part of CI.
test-lowest: .venv-lowest/installed
	.venv-lowest/bin/pytest -q --numprocesses logical --maxprocesses 4 --dist loadfile

.venv-lowest/installed: pyproject.toml setup.py
	$(PYTHON) -m venv .venv-lowest
	$(PYTHON) tests/floors.py > .venv-lowest/floors.txt
	.venv-lowest/bin/pip install --constraint .venv-lowest/floors.txt --editable ".[test]"
	.venv-lowest/bin/pip uninstall --yes outdated
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/pip install --editable .
	touch $@

.venv/installed-for-tests: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/pip install --editable ".[test]"
	# With `outdated`, wilds asks PyPI for a newer version at every import.
	$(BIN)/pip uninstall --yes outdated
	# It is no test extra, because it needs a newer NumPy than `test-lowest` has.
	$(BIN)/pip install "opencv-python-headless>=5.1"
	$(BIN)/pip install --upgrade --no-deps --target .venv/oldest open_clip_torch==$(OLDEST_OPEN_CLIP)
	touch $@ .venv/installed
