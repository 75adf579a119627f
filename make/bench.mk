# The benchmark: its workers, a full run, and a test of the harness. See docs/performance.md.

# Options for the driver, such as `--only tw-mapped,kv32`.
BENCH_ARGS ?=
# A Python that has torch. The default is installed on first use.
BENCH_TORCH ?= $(PY_TORCH)/bin/python
MPICC ?= $(if $(shell command -v mpicc.openmpi),mpicc.openmpi,mpicc)
BENCH_YUANRONG_VERSION = 0.8.1

BENCH_BUILD = $(or $(CARGO_TARGET_DIR),target)/$(patsubst dev,debug,$(or $(PROFILE),release))/bench
BENCH_FLAGS = -O3 -g -Wall -Wextra -Werror -pthread -Ibench/harness
BENCH_CFLAGS = -std=c99 -D_GNU_SOURCE $(BENCH_FLAGS)
BENCH_LINK = -L$(BENCH_BUILD) -lharness -Wl,-rpath,'$$ORIGIN'
BENCH_LIMITS = $(addprefix $(BENCH_BUILD)/,copy readv loopback)
BENCH_OURS = $(addprefix $(BENCH_BUILD)/,tensorwire tensorwire_store tensorwire_ranks)
BENCH_OPENMPI = $(addprefix $(BENCH_BUILD)/,openmpi openmpi_ranks)
BENCH_YUANRONG = $(abspath $(or $(CARGO_TARGET_DIR),target))/yuanrong-$(BENCH_YUANRONG_VERSION)
BENCH_INSTALL = $(PYTHON) -m pip install --quiet --disable-pip-version-check --no-deps \
	--only-binary :all: --upgrade --target $(BENCH_YUANRONG)
BENCH_DRIVER = python3 -m bench --workers $(BENCH_BUILD) --torch $(BENCH_TORCH)

.PHONY: bench bench-workers bench-openmpi bench-torch bench-yuanrong test-bench

bench: bench-workers bench-torch bench-yuanrong ## Measure tensorwire beside the limits and its peers
	$(BENCH_DRIVER) --yuanrong $(BENCH_YUANRONG) $(BENCH_ARGS)

test-bench: bench-workers bench-torch $(BENCH_BUILD)/faulty_store ## Check that the benchmark works; asserts no speed
	BENCH_WORKERS=$(BENCH_BUILD) python3 -m unittest -q bench.test_bench
	$(BENCH_DRIVER) --smoke

bench-workers: $(BENCH_LIMITS) $(BENCH_OPENMPI) $(BENCH_OURS)
	$(C_CARGO_BUILD) -p tensorwire-cli

bench-openmpi:
	ci/setup openmpi-bin libopenmpi-dev

bench-torch:
	$(if $(filter file,$(origin BENCH_TORCH)),$(MAKE) $(PY_TORCH)/ready)

# Where this fails, the benchmark goes on and gives the reason in openYuanrong's rows.
bench-yuanrong:
	@mkdir -p $(BENCH_YUANRONG)
	$(MAKE) -s $(BENCH_BUILD)/yuanrong 2>$(BENCH_YUANRONG)/failure \
		&& rm $(BENCH_YUANRONG)/failure || cat $(BENCH_YUANRONG)/failure >&2
	-$(MAKE) -s $(BENCH_YUANRONG)/numpy-ready

$(BENCH_YUANRONG)/numpy-ready:
	$(BENCH_INSTALL) 'numpy>=2'
	touch $@

# The wheel holds the worker, the Python client, and the C++ client with its headers. Debian's etcd
# is only unpacked, because installing it would start a service.
$(BENCH_YUANRONG)/ready:
	$(BENCH_INSTALL) openyuanrong-datasystem==$(BENCH_YUANRONG_VERSION)
	if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix $(@D)/conda --channel conda-forge etcd \
			&& ln -sf conda/bin/etcd $(@D)/etcd; \
	else \
		cd $(@D) && apt-get download -qq etcd-server && dpkg-deb -x etcd-server_*.deb debian \
			&& ln -sf debian/usr/bin/etcd etcd; \
	fi
	touch $@

$(BENCH_BUILD)/yuanrong: bench/workers/yuanrong.cpp $(BENCH_BUILD)/libharness.so \
		$(BENCH_YUANRONG)/ready
	$(CXX) -std=c++17 $(BENCH_FLAGS) -isystem $(BENCH_YUANRONG)/yr/datasystem/include $< \
		-o $@ $(BENCH_LINK) -L$(BENCH_YUANRONG)/yr/datasystem/lib -ldatasystem \
		-Wl,-rpath-link,$(BENCH_YUANRONG)/yr/datasystem/lib

$(BENCH_BUILD)/libharness.so: $(wildcard bench/harness/*)
	mkdir -p $(@D)
	$(CC) $(BENCH_CFLAGS) -shared -fPIC $(filter %.c,$^) -o $@

$(BENCH_LIMITS) $(BENCH_BUILD)/faulty_store: $(BENCH_BUILD)/%: bench/workers/%.c \
		$(BENCH_BUILD)/libharness.so
	$(CC) $(BENCH_CFLAGS) $< -o $@ $(BENCH_LINK)

$(BENCH_OPENMPI): $(BENCH_BUILD)/%: bench/workers/%.c $(BENCH_BUILD)/libharness.so | bench-openmpi
	$(MPICC) $(BENCH_CFLAGS) $< -o $@ $(BENCH_LINK)

$(BENCH_OURS): $(BENCH_BUILD)/%: bench/workers/%.c bench/workers/calls.h include/tensorwire.h \
		$(BENCH_BUILD)/libharness.so | lib
	$(CC) $(BENCH_CFLAGS) -Iinclude $< -o $@ $(BENCH_LINK) -L$(@D)/.. -ltensorwire -Wl,-rpath,'$$ORIGIN/..'
