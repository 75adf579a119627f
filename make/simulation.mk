# The seeded simulation of a cluster under faults. `cargo test` has a quick pass of it.

.PHONY: simulate

test-full: simulate

simulate: ## Simulate a cluster under faults; RUNS=100000 seeds from FIRST=0, and RUNS=1 prints a trace
	SIMULATION_FIRST=$(or $(FIRST),0) SIMULATION_RUNS=$(or $(RUNS),100000) \
		cargo test --workspace --locked --lib -- --include-ignored --nocapture \
		simulation::$(if $(filter 1,$(RUNS)),tests::the_promises_hold)
