# The device order. The other tests of nccl and hccl are in `test-devices`.

.PHONY: test-arrival-order test-order-full

test: test-arrival-order
test-full: test-order-full

# This build deadlocks on purpose, so it has a folder of its own.
test-arrival-order: ## Show that nccl and hccl deadlock without the order
	cargo test --locked --target-dir target/arrival-order --features arrival-order \
		--config profile.dev.opt-level=0 --config profile.dev.debug=false \
		--test devices deadlocks_in_arrival_order

test-order-full: ## Search and simulate the order at length
	cargo test --workspace --locked --lib order:: -- --ignored --nocapture
