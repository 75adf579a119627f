# The benchmark: its workers, a full run, and a test of the harness. See docs/benchmark.md.

# Options for the driver, such as `--only tw-mapped,kv32`.
BENCH_ARGS ?=
# Options for the sweep, such as `--table reads --path shm`.
SWEEP_ARGS ?=
# The run that `bench-docs` reads, and the runs that `bench-sweep-docs` reads.
BENCH_RESULTS ?= $(BENCH_BUILD)/results.json
SWEEP_RESULTS ?= $(BENCH_BUILD)/sweep.json
# A Python that has torch. The default is installed on first use.
BENCH_TORCH ?= $(PY_TORCH)/bin/python
MPICC ?= $(if $(shell command -v mpicc.openmpi),mpicc.openmpi,mpicc)
# Where the peers are installed, each in a folder.
BENCH_PEERS ?= $(TARGET_DIR)/peers
BENCH_MOONCAKE_VERSION = 0.3.13.post1
BENCH_NIXL_VERSION = 1.5.1
BENCH_YUANRONG_VERSION = 0.8.1

BENCH_BUILD = $(BUILD_DIR)/bench
BENCH_FLAGS = -O3 -g -Wall -Wextra -Werror -pthread -Ibench/harness
BENCH_CFLAGS = -std=c99 -D_GNU_SOURCE $(BENCH_FLAGS)
BENCH_LINK = -L$(BENCH_BUILD) -lharness -Wl,-rpath,'$$ORIGIN'
BENCH_LINK_OURS = $(BENCH_LINK) -L$(BENCH_BUILD)/.. -ltensorwire -Wl,-rpath,'$$ORIGIN/..'
BENCH_CALLS = $(wildcard bench/workers/*.h) include/tensorwire.h $(BENCH_BUILD)/libharness.so
BENCH_PLAIN = $(addprefix $(BENCH_BUILD)/,copy readv loopback redis cache_probe)
BENCH_OURS = $(addprefix $(BENCH_BUILD)/,tensorwire \
	$(addprefix tensorwire_,store ranks directory peers beside idle sweep))
SWEEP_WORKERS = $(addprefix $(BENCH_BUILD)/,readv loopback cache_probe tensorwire_sweep)
BENCH_OPENMPI = $(addprefix $(BENCH_BUILD)/,openmpi openmpi_ranks)
BENCH_YUANRONG = $(BENCH_PEERS)/yuanrong/yr/datasystem
# These two install into the target's folder. The target, a `.ready` file, holds the version.
BENCH_INSTALL = rm -rf $(@D) && $(PYTHON) -m pip install --quiet --disable-pip-version-check \
	--no-deps --only-binary :all: --target $(@D)
BENCH_CONDA = micromamba create --quiet --yes --prefix $(@D)/conda --channel conda-forge
BENCH_DRIVER = $(PYTHON) -m bench --workers $(BENCH_BUILD) --torch $(BENCH_TORCH)
SWEEP_DRIVER = $(PYTHON) -m bench.sweep --build $(BUILD_DIR) --workers $(BENCH_BUILD) \
	--peers $(BENCH_PEERS)

.PHONY: bench bench-docs bench-workers bench-openmpi bench-torch bench-peers test-bench \
	bench-sweep bench-sweep-docs bench-sweep-workers \
	$(addprefix bench-peer-,numpy nixl mooncake yuanrong redis)

bench: bench-workers bench-torch bench-peers ## Measure tensorwire beside the limits and its peers
	$(BENCH_DRIVER) --peers $(BENCH_PEERS) $(BENCH_ARGS)

bench-docs: ## Write the last run's tables and chart into the docs and the README
	$(PYTHON) -m bench.publish $(BENCH_RESULTS)

bench-sweep: bench-sweep-workers cli bench-peers $(TARGET_DIR)/models/distilgpt2/model.safetensors ## Time sizes drawn anew, each beside the fastest peer
	$(SWEEP_DRIVER) --model $(TARGET_DIR)/models/distilgpt2 $(SWEEP_ARGS)

bench-sweep-docs: ## Write the last sweep, of three runs, into the docs and the README
	$(PYTHON) -m bench.sweep.publish $(SWEEP_RESULTS)

test-bench: bench-workers bench-torch bench-peer-numpy $(BENCH_BUILD)/faulty_store ## Check that the benchmark works; asserts no speed
	BENCH_WORKERS=$(BENCH_BUILD) python3 -m unittest -q bench.test_bench
	$(BENCH_DRIVER) --smoke
	PYTHONPATH=$(BENCH_PEERS)/numpy BENCH_WORKERS=$(BENCH_BUILD) \
		$(PYTHON) -m unittest -q bench.sweep.test_sweep
	$(SWEEP_DRIVER) --smoke

bench-sweep-workers: $(SWEEP_WORKERS)

bench-workers: $(BENCH_PLAIN) $(BENCH_OPENMPI) $(BENCH_OURS) $(BENCH_BUILD)/libtwin.so
	$(C_CARGO_BUILD) -p tensorwire-cli

bench-openmpi:
	ci/setup openmpi-bin libopenmpi-dev

bench-torch:
	$(if $(filter file,$(origin BENCH_TORCH)),$(MAKE) $(PY_TORCH)/ready)

# Where one fails, the benchmark goes on and gives the reason in that peer's rows.
bench-peers:
	@mkdir -p $(BENCH_PEERS)
	@for peer in numpy nixl mooncake yuanrong redis; do \
		$(MAKE) -s bench-peer-$$peer 2>$(BENCH_PEERS)/$$peer.failure \
			&& rm $(BENCH_PEERS)/$$peer.failure || cat $(BENCH_PEERS)/$$peer.failure >&2; \
	done

bench-peer-numpy: $(BENCH_PEERS)/numpy/2.ready
bench-peer-nixl: $(BENCH_PEERS)/nixl/$(BENCH_NIXL_VERSION).ready
bench-peer-yuanrong: $(BENCH_BUILD)/yuanrong
bench-peer-mooncake: $(BENCH_PEERS)/mooncake/$(BENCH_MOONCAKE_VERSION).ready
	ci/setup libcurl4 libibverbs1 libnuma1
bench-peer-redis: $(BENCH_PEERS)/redis/any.ready

$(BENCH_PEERS)/numpy/%.ready:
	$(BENCH_INSTALL) 'numpy>=$*'
	echo $* >$@

$(BENCH_PEERS)/nixl/%.ready:
	$(BENCH_INSTALL) nixl-cu12==$*
	echo $* >$@

$(BENCH_PEERS)/mooncake/%.ready:
	$(BENCH_INSTALL) mooncake-transfer-engine-non-cuda==$*
	chmod +x $(@D)/mooncake/mooncake_master
	echo $* >$@

# The wheel holds the worker, the Python client, and the C++ client with its headers.
$(BENCH_PEERS)/yuanrong/%.ready: | etcd
	$(BENCH_INSTALL) openyuanrong-datasystem==$*
	ln -sf $(abspath $(ETCD)) $(@D)/etcd
	echo $* >$@

# Debian's redis-tools has no service, and its checker is the server when called by that name.
$(BENCH_PEERS)/redis/any.ready:
	rm -rf $(@D) && mkdir -p $(@D)
	if command -v micromamba >/dev/null; then \
		$(BENCH_CONDA) redis-server && ln -s conda/bin/redis-server $(@D)/redis-server; \
	else \
		ci/setup redis-tools && ln -s "$$(command -v redis-check-rdb)" $(@D)/redis-server; \
	fi
	$(@D)/redis-server --version >$(@D)/version
	sed 's/.* v=\([^ ]*\).*/\1/' $(@D)/version >$@

$(BENCH_BUILD)/yuanrong: bench/workers/yuanrong.cpp $(BENCH_BUILD)/libharness.so \
		$(BENCH_PEERS)/yuanrong/$(BENCH_YUANRONG_VERSION).ready
	$(CXX) -std=c++17 $(BENCH_FLAGS) -isystem $(BENCH_YUANRONG)/include $< -o $@ $(BENCH_LINK) \
		-L$(BENCH_YUANRONG)/lib -ldatasystem -Wl,-rpath-link,$(BENCH_YUANRONG)/lib

$(BENCH_BUILD)/libharness.so: $(wildcard bench/harness/*)
	mkdir -p $(@D)
	$(CC) $(BENCH_CFLAGS) -shared -fPIC $(filter %.c,$^) -o $@

$(BENCH_PLAIN) $(BENCH_BUILD)/faulty_store: $(BENCH_BUILD)/%: bench/workers/%.c \
		$(BENCH_BUILD)/libharness.so
	$(CC) $(BENCH_CFLAGS) $< -o $@ $(BENCH_LINK)

$(BENCH_OPENMPI): $(BENCH_BUILD)/%: bench/workers/%.c $(BENCH_BUILD)/libharness.so | bench-openmpi
	$(MPICC) $(BENCH_CFLAGS) $< -o $@ $(BENCH_LINK)

$(BENCH_OURS): $(BENCH_BUILD)/%: bench/workers/%.c $(BENCH_CALLS) | lib
	$(CC) $(BENCH_CFLAGS) -Iinclude $< -o $@ $(BENCH_LINK_OURS)

$(BENCH_BUILD)/libtwin.so: bench/workers/tensorwire_twin.c $(BENCH_CALLS) | lib
	$(CC) $(BENCH_CFLAGS) -Iinclude -shared -fPIC $< -o $@ $(BENCH_LINK_OURS)
