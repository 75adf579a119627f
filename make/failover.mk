# The etcd that tests and the benchmark start, and the tests of changing leaders on it.

ETCD_HOME = $(TARGET_DIR)/etcd
# Name another to skip the download.
ETCD ?= $(ETCD_HOME)/etcd

.PHONY: etcd test-failover

etcd:
	@$(MAKE) -s $(ETCD)

# Debian's is only unpacked, because installing it would start a service.
$(ETCD_HOME)/etcd:
	mkdir -p $(@D)
	if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix $(@D)/conda --channel conda-forge etcd \
			&& ln -sf conda/bin/etcd $@; \
	else \
		cd $(@D) && apt-get download -qq etcd-server && dpkg-deb -x etcd-server_*.deb debian \
			&& ln -sf debian/usr/bin/etcd $@; \
	fi

test-failover: etcd ## Kill and freeze elected leaders under load, on a real etcd of three members
	ETCD=$(ETCD) $(CARGO_TEST) --test cli -- --ignored --nocapture --test-threads 3 failover::

test: test-failover
