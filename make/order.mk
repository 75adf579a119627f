# The device order. The tests of nccl and hccl are in `test-devices`.

.PHONY: test-order-full

test-full: test-order-full

test-order-full: ## Search and simulate the order at length
	$(CARGO_TEST) --lib -- --ignored --nocapture order::
