# The entry points. The rules for each part are in make/.

.DEFAULT_GOAL := build
.NOTPARALLEL:
.PHONY: build demo check test test-full setup lint lint-rust check-rust test-rust test-rust-full clean

# `dev` builds faster and runs slower. The tests all use it, so that the library is compiled once.
export PROFILE ?= $(if $(filter check test%,$(MAKECMDGOALS)),dev,release)

build: lib cli

# The main job on this machine alone: a paged KV cache from C, then a checkpoint from the command line.
demo: demo-c demo-cli

# The inner loop.
check: lint check-rust check-python

# What CI runs.
test: setup lint test-rust test-c test-model test-python test-bench demo

# Adds full sizes, long random runs and the install from a git URL.
test-full: test test-rust-full test-python-full

setup:
	@ci/setup bsdutils cmake curl diffutils g++ git iproute2 pkg-config util-linux valgrind
	@python3 -c 'import ensurepip' 2>/dev/null || ci/setup python3-venv

lint: lint-rust lint-python

lint-rust:
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings

# Many tests wait for a timeout, so more of them run than there are cores.
check-rust:
	cargo test --workspace --locked -q -- --test-threads 4 --skip verbs::scale --skip twenty_starts

test-rust:
	cargo test --workspace --locked --no-fail-fast

test-rust-full:
	PROPTEST_CASES=100000 cargo test --workspace --locked --lib
	cargo test --workspace --locked --test black_box -- --ignored --skip rdma:: --skip faults::namespaces

clean:
	cargo clean

# Last, so that what they add to `test` runs after `setup`.
include $(wildcard make/*.mk)
