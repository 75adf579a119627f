# Device memory, on the doubles. The Python and C tests of it are among those of their languages.

.PHONY: test-devices test-device-conformance lint-devices

test: test-devices
lint: lint-devices

test-devices: test-device-conformance ## Test device memory, cuda_ipc, nccl and hccl on the doubles
	$(CARGO_TEST) --test devices

# One case at a time, since they read the process's counters.
test-device-conformance: doubles
	LD_LIBRARY_PATH='$(DOUBLES)' DOUBLES_OWN_HANDLES=1 DOUBLES_LEAKS=comms,groups \
		$(CARGO_TEST) --lib -- --ignored --test-threads 1 conformance::device::

# `--all-targets` leaves out a test that does not run by default.
lint-devices:
	cargo clippy --workspace --locked --test devices -- -D warnings
