# What the tests of compatibility hold later builds to. docs/testing.md says when to run it.

FREEZE_TESTS = $(CARGO_TEST) --test black_box --

.PHONY: freeze

freeze: ## Copy the header and record the wire anew, and replay the new recording
	cp include/tensorwire.h ffi-tests/frozen/tensorwire.h
	FREEZE=1 $(FREEZE_TESTS) compatibility::a_new_recording
	$(FREEZE_TESTS) compatibility::
