# The openYuanrong drop-in with MindSpore's tensors. Its other tests are among the Python ones.

COMPAT_ENV = $(TARGET_DIR)/python/mindspore

.PHONY: test-compat-full

test-full: test-compat-full

test-compat-full: ## Test the openYuanrong drop-in with MindSpore, which takes 3 GB to install
	cmp -s python/requirements-mindspore.txt $(COMPAT_ENV)/ready || { \
		rm -rf $(COMPAT_ENV) && $(PYTHON) -m venv $(COMPAT_ENV) && \
		$(COMPAT_ENV)/bin/python -m pip install --quiet --no-compile \
			-r python/requirements-mindspore.txt && \
		cp python/requirements-mindspore.txt $(COMPAT_ENV)/ready; }
	$(CARGO) build --locked -p tensorwire-capi
	$(PY_FROM_TREE) $(COMPAT_ENV)/bin/python -m pytest -q python/tests/yuanrong/test_mindspore.py
