# The benchmark: its workers, a full run, and a test of the harness. See docs/performance.md.

# Options for the driver, such as `--only tw-mapped,kv32`.
BENCH_ARGS ?=
# A Python that has torch. The default is installed on first use.
BENCH_TORCH ?= $(PY_TORCH)/bin/python
MPICC ?= mpicc

BENCH_BUILD = $(or $(CARGO_TARGET_DIR),target)/$(patsubst dev,debug,$(or $(PROFILE),release))/bench
BENCH_CFLAGS = -std=c99 -D_GNU_SOURCE -O3 -g -Wall -Wextra -Werror -pthread -Ibench/harness
BENCH_LINK = -L$(BENCH_BUILD) -lharness -Wl,-rpath,'$$ORIGIN'
BENCH_LIMITS = $(addprefix $(BENCH_BUILD)/,copy readv loopback)
BENCH_DRIVER = python3 -m bench --workers $(BENCH_BUILD) --torch $(BENCH_TORCH)

.PHONY: bench bench-workers bench-openmpi bench-torch test-bench

bench: bench-workers bench-torch ## Measure tensorwire beside the machine's limits and Open MPI
	$(BENCH_DRIVER) $(BENCH_ARGS)

test-bench: bench-workers bench-torch ## Check that the benchmark works; asserts no speed
	BENCH_WORKERS=$(BENCH_BUILD) python3 -m unittest -q bench.test_bench
	$(BENCH_DRIVER) --smoke

bench-workers: $(BENCH_LIMITS) $(BENCH_BUILD)/openmpi $(BENCH_BUILD)/tensorwire

bench-openmpi:
	ci/setup openmpi-bin libopenmpi-dev

bench-torch:
	$(if $(filter file,$(origin BENCH_TORCH)),$(MAKE) $(PY_TORCH)/ready)

$(BENCH_BUILD)/libharness.so: $(wildcard bench/harness/*)
	mkdir -p $(@D)
	$(CC) $(BENCH_CFLAGS) -shared -fPIC $(filter %.c,$^) -o $@

$(BENCH_LIMITS): $(BENCH_BUILD)/%: bench/workers/%.c $(BENCH_BUILD)/libharness.so
	$(CC) $(BENCH_CFLAGS) $< -o $@ $(BENCH_LINK)

$(BENCH_BUILD)/openmpi: bench/workers/openmpi.c $(BENCH_BUILD)/libharness.so | bench-openmpi
	$(MPICC) $(BENCH_CFLAGS) $< -o $@ $(BENCH_LINK)

$(BENCH_BUILD)/tensorwire: bench/workers/tensorwire.c include/tensorwire.h \
		$(BENCH_BUILD)/libharness.so | lib
	$(CC) $(BENCH_CFLAGS) -Iinclude $< -o $@ $(BENCH_LINK) -L$(@D)/.. -ltensorwire -Wl,-rpath,'$$ORIGIN/..'
