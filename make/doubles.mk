# The test doubles of CUDA, NCCL, ACL and HCCL. See docs/doubles.md.

CARGO ?= cargo

DOUBLES_TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
DOUBLES := $(DOUBLES_TARGET)/doubles

.PHONY: doubles doubles-folder

doubles: ## Build the doubles into target/doubles
	$(CARGO) build --locked -q -p doubles-simulator
	doubles/link.sh '$(DOUBLES_TARGET)/debug/libsimulator.so' '$(DOUBLES)'

# For the test harnesses.
doubles-folder: doubles
	@echo '$(DOUBLES)'
