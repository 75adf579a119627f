# Faults that take seconds or need namespaces, and fuzzing at length. See docs/faults.md.

FUZZ_SECONDS ?= 60
FUZZ_SEED ?= $(shell date +%s%N)
FAULT_TESTS := cargo test --workspace --locked --test black_box -- --ignored

.PHONY: test-faults fuzz

test: test-faults
test-full: fuzz

test-faults: ## Test idle cost, leaks, clock skew and containers
	@ci/setup iproute2 util-linux
	$(FAULT_TESTS) faults::everywhere
	@export PATH="$$PATH:/usr/sbin:/sbin"; \
	if reason=$$(unshare --map-root-user --net --mount --uts --pid --time --fork \
			ip link add name left type veth peer name right 2>&1); then \
		$(FAULT_TESTS) faults::namespaces; \
	else \
		echo "SKIPPED faults::namespaces: cannot make namespaces here: $$reason"; \
	fi

fuzz: ## Run each fuzz test for FUZZ_SECONDS, from a new FUZZ_SEED
	FUZZ_SECONDS='$(FUZZ_SECONDS)' FUZZ_SEED='$(FUZZ_SEED)' \
		cargo test --workspace --locked --lib --bins -- fuzz:: --show-output
