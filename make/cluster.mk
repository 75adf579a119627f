# The host file of `tensorwire reserve` under both real mpiruns.

.PHONY: test-host-file

test-host-file: ## Start ranks from a reservation's host file with Open MPI and MPICH
	ci/setup openmpi-bin mpich
	cargo test --locked -p tensorwire-cli --test cli -- --ignored placing::

test: test-host-file
