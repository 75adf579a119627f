# The seeded simulation of a cluster under faults. `cargo test` has a quick pass of it.

.PHONY: simulate test-simulation

test: test-simulation
test-full: simulate

test-simulation: ## The quick pass with every planted bug, also those that take many runs to find
	$(CARGO_TEST) --lib -- --include-ignored simulation::

simulate: ## Simulate a cluster under faults; RUNS=100000 seeds from FIRST=0, and RUNS=1 prints a trace
	SIMULATION_FIRST=$(or $(FIRST),0) SIMULATION_RUNS=$(or $(RUNS),100000) \
		$(CARGO_TEST) --lib -- --include-ignored --nocapture \
		simulation::$(if $(filter 1,$(RUNS)),tests::the_promises_hold)
