# Faults that take seconds or need namespaces, and fuzzing at length. See docs/faults.md.

FUZZ_SECONDS ?= 60
FUZZ_SEED ?= $(shell date +%s%N)
FAULT_TESTS := $(CARGO_TEST) --test black_box -- --ignored

.PHONY: test-faults fuzz

test: test-faults
test-full: fuzz

test-faults: ## Test idle cost, leaks, clock skew and containers
	@ci/setup iproute2 util-linux
	$(FAULT_TESTS) faults::everywhere
	$(call test_if,unshare --map-root-user --net --mount --uts --pid --time --fork \
			ip link add name left type veth peer name right, \
		$(FAULT_TESTS) faults::namespaces, faults::namespaces: cannot make namespaces here)

fuzz: ## Run each fuzz test for FUZZ_SECONDS, from a new FUZZ_SEED
	FUZZ_SECONDS='$(FUZZ_SECONDS)' FUZZ_SEED='$(FUZZ_SEED)' \
		$(CARGO_TEST) --lib --bins -- testing::fuzz:: checkpoint::fuzz:: --show-output
