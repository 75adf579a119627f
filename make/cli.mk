# The tensorwire command: its build, its demo and its test on a real model.

CLI_MODEL := $(TARGET_DIR)/models/distilgpt2/model.safetensors
CLI_MODEL_URL := $(or $(HF_ENDPOINT),https://huggingface.co)/distilbert/distilgpt2/resolve/main/model.safetensors
CLI_MODEL_TESTS := TEST_MODEL='$(CLI_MODEL)' $(CARGO_TEST) --test cli -- --ignored

.PHONY: cli demo-cli test-model

cli: ## Build the tensorwire command
	$(C_CARGO_BUILD) -p tensorwire-cli

demo-cli: cli ## Move a generated checkpoint between two processes
	cli/demo.sh '$(BUILD_DIR)/tensorwire'

test-model: $(CLI_MODEL) ## Move distilgpt2 over shm, and over tcp between network namespaces
	$(CLI_MODEL_TESTS) model:: --skip model::namespaces
	$(call test_if,unshare --map-root-user --net --mount ip link add name left type veth peer name right, \
		$(CLI_MODEL_TESTS) model::namespaces, \
		model::namespaces (tcp between namespaces, full disk): cannot make namespaces here)

$(CLI_MODEL):
	curl --fail --location --silent --show-error --retry 3 --create-dirs --output '$@.part' '$(CLI_MODEL_URL)'
	mv '$@.part' '$@'
