# Real processes at mixed work, killed and stopped at random.

SOAK_SECONDS ?= 15
SOAK_SEED ?=

.PHONY: soak

soak: ## Inject faults for SOAK_SECONDS, with every byte checked; SOAK_SEED repeats their order
	SOAK_SECONDS='$(SOAK_SECONDS)' SOAK_SEED='$(SOAK_SEED)' \
		$(CARGO_TEST) --test black_box -- --ignored --nocapture soak::

test: soak
