# The C library: building, installing, testing and the demo.

PREFIX ?= /usr/local

C_CARGO_BUILD = $(CARGO) build --locked --profile $(PROFILE) -p tensorwire-capi

.PHONY: lib header install test-c demo-c

# The link is the library's soname, which programs built against this tree look for.
lib:
	$(C_CARGO_BUILD)
	ln -sf libtensorwire.so "$(BUILD_DIR)/libtensorwire.so.1"

header:
	$(CARGO) run --locked -q -p tensorwire-header

install:
	$(C_CARGO_BUILD) -p tensorwire-cli
	packaging/install.sh "$(BUILD_DIR)" "$(PREFIX)" "$(DESTDIR)"

test-c: doubles
	$(CARGO_TEST) -q --bin tensorwire-header
	rm -rf "$(BUILD_DIR)/ffi-tests"
	$(MAKE) install DESTDIR= PREFIX="$(BUILD_DIR)/ffi-tests/prefix"
	DOUBLES='$(DOUBLES)' ffi-tests/run.sh "$(BUILD_DIR)/ffi-tests/prefix" "$(BUILD_DIR)/ffi-tests/build"

demo-c: lib
	$(CC) -std=c99 -O2 -Wall -Wextra -Iinclude examples/c/kv_handoff.c -o "$(BUILD_DIR)/kv_handoff" \
		-L"$(BUILD_DIR)" -ltensorwire -Wl,-rpath,'$$ORIGIN'
	"$(BUILD_DIR)/kv_handoff"
