# The tensorwire command: its build, its demo and its test on a real model.

CLI_TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
CLI_MODEL := $(CLI_TARGET)/models/distilgpt2/model.safetensors
CLI_MODEL_URL := $(or $(HF_ENDPOINT),https://huggingface.co)/distilbert/distilgpt2/resolve/main/model.safetensors
CLI_MODEL_TESTS := TEST_MODEL='$(CLI_MODEL)' cargo test --workspace --locked --test cli -- --ignored

.PHONY: cli demo-cli test-model

cli: ## Build the tensorwire command
	$(C_CARGO_BUILD) -p tensorwire-cli

demo-cli: cli ## Move a generated checkpoint between two processes
	cli/demo.sh '$(abspath $(C_BUILD))/tensorwire'

test-model: $(CLI_MODEL) ## Move distilgpt2 over shm, and over tcp between network namespaces
	$(CLI_MODEL_TESTS) model:: --skip model::namespaces
	@export PATH="$$PATH:/usr/sbin:/sbin"; \
	if reason=$$(unshare --map-root-user --net --mount ip link add name left type veth peer name right 2>&1); then \
		$(CLI_MODEL_TESTS) model::namespaces; \
	else \
		echo "SKIPPED model::namespaces (tcp between namespaces, full disk): cannot make namespaces here: $$reason"; \
	fi

$(CLI_MODEL):
	curl --fail --location --silent --show-error --retry 3 --create-dirs --output '$@.part' '$(CLI_MODEL_URL)'
	mv '$@.part' '$@'
