# The model check of the reads that need no message. See docs/testing.md.

LOOM_CHECK = --locked -q -p loom-check --features loom --config profile.dev.package.loom.opt-level=2

.PHONY: test-loom

test: test-loom

test-loom: ## Check the shared-memory protocol with loom, and that it needs each of its fences
	$(CARGO) run $(LOOM_CHECK)
	$(CARGO) clippy $(LOOM_CHECK) -- -D warnings
