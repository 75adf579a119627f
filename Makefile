# The entry points. The rules for each part are in make/.

.DEFAULT_GOAL := build
.NOTPARALLEL:
.PHONY: build demo check test test-full setup lint lint-rust check-rust test-rust test-rust-full test-avx2 clean

# `dev` builds faster and runs slower. The tests all use it, so that the library is compiled once.
export PROFILE ?= $(if $(filter check test%,$(MAKECMDGOALS)),dev,release)

CARGO ?= cargo
TARGET_DIR := $(abspath $(or $(CARGO_TARGET_DIR),target))
BUILD_DIR := $(TARGET_DIR)/$(patsubst dev,debug,$(or $(PROFILE),release))

# Every recipe runs Rust tests with this, which fails on a name that matches no test.
CARGO_TEST := ci/run-tests $(CARGO) test --workspace --locked

# $(call test_if,PROBE,COMMAND,MESSAGE) runs the tests of COMMAND if PROBE succeeds, and otherwise
# says that they are skipped, with PROBE's output. Such tests are marked `ignore`, so none counts as passed.
test_if = @export PATH="$$PATH:/usr/sbin:/sbin"; \
	if reason=$$($(1) 2>&1); then $(2); else echo "SKIPPED $(strip $(3))$${reason:+: $$reason}"; fi

build: lib cli

# The main job on this machine alone: a paged KV cache from C, then a checkpoint from the command line.
demo: demo-c demo-cli

# The inner loop.
check: lint check-rust test-avx2 check-python

# What CI runs.
test: setup lint test-rust test-avx2 test-c test-model test-python test-bench demo

# Adds full sizes, long random runs and the install from a git URL.
test-full: test test-rust-full test-python-full

setup:
	@ci/setup bsdutils cmake curl diffutils g++ git iproute2 pkg-config util-linux valgrind
	@python3 -c 'import ensurepip' 2>/dev/null || ci/setup python3-venv

lint: lint-rust lint-python

lint-rust:
	$(CARGO) fmt --all --check
	$(CARGO) clippy --workspace --all-targets --locked -- -D warnings

# Many tests wait for a timeout, so more of them run than there are cores.
check-rust:
	$(CARGO_TEST) -q -- --test-threads 4 --skip verbs::scale --skip twenty_starts

test-rust:
	$(CARGO_TEST) --no-fail-fast

test-avx2:
	$(call test_if,grep -qw avx2 /proc/cpuinfo,$(CARGO_TEST) -q --lib -- --ignored avx2::, \
		avx2::tests: this processor has no AVX2)

test-rust-full:
	PROPTEST_CASES=100000 $(CARGO_TEST) --lib
	$(CARGO_TEST) --test black_box -- --ignored --skip rdma:: --skip faults::namespaces

clean:
	$(CARGO) clean

# Last, so that what they add to `test` runs after `setup`.
include $(wildcard make/*.mk)
