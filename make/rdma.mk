# The rdma transport, on Soft-RoCE in an emulated guest.

RDMA_MODEL := $(TARGET_DIR)/models/all-MiniLM-L6-v2/model.safetensors
RDMA_SHIM := $(TARGET_DIR)/libverbs-shim.so
RDMA_MODEL_URL := $(or $(HF_ENDPOINT),https://huggingface.co)/sentence-transformers/all-MiniLM-L6-v2/resolve/main/model.safetensors

RDMA_TESTS := TEST_DOUBLES='$(DOUBLES)' TEST_VERBS_SHIM='$(RDMA_SHIM)' TEST_MODEL='$(RDMA_MODEL)' \
	TEST_PYTHON='$(PY_TOOLS)/bin/python' TENSORWIRE_LIBRARY='$(TARGET_DIR)/debug/libtensorwire.so' ci/test-rdma

.PHONY: test-rdma test-rdma-full setup-rdma

test: test-rdma
test-full: test-rdma-full

setup-rdma:
	@ci/setup libibverbs-dev
	ci/rxe-vm --setup
	mkdir -p '$(TARGET_DIR)'
	$(CC) -shared -fPIC -Wall -Wextra -Werror tests/rdma/shim.c -libverbs -o '$(RDMA_SHIM)'

test-rdma: setup-rdma doubles $(RDMA_MODEL) ## Check the verbs declarations, and test rdma on Soft-RoCE
	$(CARGO_TEST) --test headers -- --ignored every_declaration_agrees
	$(RDMA_TESTS)

# Pinning is what rdma does, so it has a test of its own for the locked-memory limit.
# CPU time means nothing under emulation.
test-rdma-full: setup-rdma doubles $(PY_TOOLS)/ready ## Run the other rdma tests, and those of promises, verbs and faults over rdma
	$(CARGO) build --locked -p tensorwire-capi -p tensorwire-cli
	$(RDMA_TESTS) full
	$(RDMA_TESTS) paths promises:: verbs:: store::faults groups::faults \
		--skip verbs::scale --skip may_lock_no_memory --skip waited_for_at_no_cost --skip percent_of_a_core

$(RDMA_MODEL):
	curl --fail --location --silent --show-error --retry 3 --create-dirs --output '$@.part' '$(RDMA_MODEL_URL)'
	mv '$@.part' '$@'
