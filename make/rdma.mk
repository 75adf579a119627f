# The rdma transport, on Soft-RoCE in an emulated guest.

RDMA_MODEL := $(PY_TARGET)/models/all-MiniLM-L6-v2/model.safetensors
RDMA_SHIM := $(PY_TARGET)/libverbs-shim.so
RDMA_MODEL_URL := $(or $(HF_ENDPOINT),https://huggingface.co)/sentence-transformers/all-MiniLM-L6-v2/resolve/main/model.safetensors

.PHONY: test-rdma test-rdma-full setup-rdma

test: test-rdma
test-full: test-rdma-full

setup-rdma:
	@ci/setup libibverbs-dev
	ci/rxe-vm --setup

test-rdma: setup-rdma doubles $(RDMA_MODEL) $(PY_TOOLS)/ready ## Check the verbs declarations, and test rdma on Soft-RoCE
	cargo test --workspace --locked --test headers -- --ignored every_declaration_agrees
	cargo build --locked -p tensorwire -p tensorwire-cli
	$(CC) -shared -fPIC -Wall -Wextra -Werror tests/rdma/shim.c -libverbs -o '$(RDMA_SHIM)'
	TEST_DOUBLES='$(DOUBLES)' TEST_VERBS_SHIM='$(RDMA_SHIM)' \
		TEST_MODEL='$(RDMA_MODEL)' TEST_PYTHON='$(PY_TOOLS)/bin/python' \
		TENSORWIRE_LIBRARY='$(PY_TARGET)/debug/libtensorwire.so' ci/test-rdma

test-rdma-full: setup-rdma ## Run the tests of the verbs over rdma too
	ci/test-rdma --verbs

$(RDMA_MODEL):
	curl --fail --location --silent --show-error --retry 3 --create-dirs --output '$@.part' '$(RDMA_MODEL_URL)'
	mv '$@.part' '$@'
