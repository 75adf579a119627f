# The vLLM connector between real servers. Its tests that need no vLLM are among the Python ones.

VLLM_ENV = $(TARGET_DIR)/python/vllm
VLLM_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
# More arguments for pytest, such as `-k Shm`.
VLLM_TESTS ?=

.PHONY: test-vllm

test-full: test-vllm

test-vllm: ## Test the vLLM connector with real servers, which takes 8 GB to install
	@ci/setup curl iproute2 util-linux
	cmp -s python/requirements-vllm.txt $(VLLM_ENV)/ready || { \
		rm -rf $(VLLM_ENV) && $(call PY_VENV,$(VLLM_ENV)) && \
		$(VLLM_ENV)/bin/python -m pip install --quiet uv && \
		$(VLLM_ENV)/bin/uv pip install --quiet --python $(VLLM_ENV)/bin/python \
			-r python/requirements-vllm.txt && \
		cp python/requirements-vllm.txt $(VLLM_ENV)/ready; }
	$(VLLM_ENV)/bin/python -c 'from huggingface_hub import snapshot_download as download; \
		download("$(VLLM_MODEL)", allow_patterns=["*.json", "*.txt", "model.safetensors"])'
	$(CARGO) build --locked -p tensorwire-capi -p tensorwire-cli
	PATH='$(VLLM_ENV)/bin:$(TARGET_DIR)/debug':"$$PATH" MODEL=$(VLLM_MODEL) $(PY_FROM_TREE) \
		unshare --map-root-user --net sh -c 'ip link set lo up && exec python -m pytest -q "$$@"' \
		pytest python/tests/vllm_connector/test_servers.py $(VLLM_TESTS)
