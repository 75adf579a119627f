# The tests of several nodes that wait for a lease, or need a real mpirun.

.PHONY: test-cluster

test-cluster: ## Freeze and cut off nodes, and start ranks from a reservation's host file
	ci/setup openmpi-bin mpich
	$(CARGO_TEST) --test black_box --test cli -- --ignored cluster:: placing::

test: test-cluster
