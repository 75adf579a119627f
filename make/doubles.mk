# The test doubles of CUDA, NCCL, ACL and HCCL. See docs/doubles.md.

DOUBLES := $(TARGET_DIR)/doubles
VENDOR_HEADERS := $(TARGET_DIR)/vendor-headers
# Optimising bindgen takes far longer than running it.
HEADER_CHECK = --locked -q -p header-check --features bindgen \
	--config profile.dev.opt-level=0 --config profile.dev.debug=false

.PHONY: doubles doubles-folder test-doubles test-headers

test: test-doubles test-headers

doubles: ## Build the doubles into target/doubles
	$(CARGO) build --locked -q -p doubles-simulator
	doubles/link.sh '$(TARGET_DIR)/debug/libsimulator.so' '$(DOUBLES)'

# For the test harnesses.
doubles-folder: doubles
	@echo '$(DOUBLES)'

test-doubles: doubles ## Run the negative controls and the doubles' own tests
	$(MAKE) -s $(PY_TOOLS)/ready
	$(PY_TOOLS)/bin/python -m pytest -q doubles/tests
	ci/run-tests $(CARGO) test --locked -q -p doubles --test loading

test-headers: $(VENDOR_HEADERS)/ready ## Compare all vendor declarations with the vendors' headers
	@ci/setup libclang-dev
	$(CARGO) run $(HEADER_CHECK) -- '$(VENDOR_HEADERS)' .
	$(CARGO) clippy $(HEADER_CHECK) -- -D warnings

# `ready` is a copy of the script, which holds the pins.
$(VENDOR_HEADERS)/ready: sys/header-check/fetch.py
	cmp -s $< $@ || { $(MAKE) -s $(PY_TOOLS)/ready && rm -rf $(@D) && $(PY_TOOLS)/bin/python $< $(@D); }
	cp $< $@
