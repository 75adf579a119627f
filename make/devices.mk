# Device memory, on the doubles. The Python and C tests of it are among those of their languages.

.PHONY: test-devices lint-devices

test: test-devices
lint: lint-devices

test-devices: ## Test device memory, cuda_ipc, nccl and hccl on the doubles
	$(CARGO_TEST) --test devices

# `--all-targets` leaves out a test that does not run by default.
lint-devices:
	cargo clippy --workspace --locked --test devices -- -D warnings
