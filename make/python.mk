# The Python package: its linters, its wheel and its tests. Environments are made under target/.

PYTHON ?= python3
# The cargo profile of the wheel that `test-python` installs.
PYTHON_PROFILE ?= dev

PY_TOOLS := $(TARGET_DIR)/python/tools
PY_TORCH := $(TARGET_DIR)/python/torch
PY_FROM_TREE := PYTHONPATH='$(CURDIR)/python' TENSORWIRE_LIBRARY='$(TARGET_DIR)/debug/libtensorwire.so'
PY_VENV = { $(PYTHON) -m venv $(1) || { echo 'On Debian, install python3-venv.' >&2; exit 1; }; }
PY_FILES = $(shell git ls-files --cached --others --exclude-standard '*.py')

.PHONY: wheel format-python lint-python check-python install-test-wheel test-python test-python-full

wheel: $(PY_TOOLS)/ready ## Build the Python wheel into dist/
	$(PY_TOOLS)/bin/python -m pip wheel --quiet --no-deps --wheel-dir dist .

format-python: $(PY_TOOLS)/ready
	$(PY_TOOLS)/bin/ruff check --quiet --select I --fix $(PY_FILES)
	$(PY_TOOLS)/bin/ruff format --quiet $(PY_FILES)

lint-python: $(PY_TOOLS)/ready ## Check the format, lints and types of the Python code
	$(PY_TOOLS)/bin/ruff format --check $(PY_FILES)
	$(PY_TOOLS)/bin/ruff check $(PY_FILES)
	$(PY_TOOLS)/bin/mypy

check-python: $(PY_TOOLS)/ready ## Run the quick Python tests on the source tree, without torch or the drop-in
	$(CARGO) build --locked -p tensorwire-capi -p tensorwire-cli
	$(PY_FROM_TREE) $(PY_TOOLS)/bin/python -m pytest -q \
		--ignore python/tests/with_torch --ignore python/tests/yuanrong -m 'not (wheel or torch or slow or full)'

install-test-wheel: $(PY_TORCH)/ready
	TENSORWIRE_PROFILE=$(PYTHON_PROFILE) \
		$(PY_TORCH)/bin/python -m pip install --quiet --force-reinstall --no-deps .

PY_TEST_WHEEL = env -u PYTHONPATH -u TENSORWIRE_LIBRARY $(PY_TORCH)/bin/python -m pytest -q

test-python: install-test-wheel ## Test the installed wheel, with torch and a real model
	$(PY_TEST_WHEEL) -m 'not full'

test-python-full: install-test-wheel ## Install from a git URL, and run the long Python tests
	$(PY_TEST_WHEEL) -m full

# Each `ready` is a copy of the requirements, so a checkout that only touches them costs nothing.
$(PY_TOOLS)/ready: python/requirements-dev.txt
	cmp -s $< $@ || { rm -rf $(PY_TOOLS) && $(call PY_VENV,$(PY_TOOLS)); }
	$(PY_TOOLS)/bin/python -m pip install --quiet -r $<
	cp $< $@

# conda-forge's CPU build of torch is a fraction of the size of pip's, which brings CUDA along.
$(PY_TORCH)/ready: python/requirements-torch.txt
	cmp -s $< $@ || { rm -rf $(PY_TORCH) && if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix $(PY_TORCH) --channel conda-forge \
			python=3.11 pip pytorch-cpu transformers; \
	else \
		$(call PY_VENV,$(PY_TORCH)); \
	fi; }
	$(PY_TORCH)/bin/python -m pip install --quiet -r $<
	cp $< $@
