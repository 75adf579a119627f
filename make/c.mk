# The C library: building, installing, testing and the demo.

PREFIX ?= /usr/local
CARGO ?= cargo

C_BUILD = $(or $(CARGO_TARGET_DIR),target)/$(patsubst dev,debug,$(PROFILE))
C_CARGO_BUILD = $(CARGO) build --locked --profile $(PROFILE) -p tensorwire

.PHONY: lib header install test-c demo-c

# The link is the library's soname, which programs built against this tree look for.
lib:
	$(C_CARGO_BUILD)
	ln -sf libtensorwire.so "$(C_BUILD)/libtensorwire.so.1"

header:
	$(CARGO) run --locked -q -p tensorwire-header

install:
	$(C_CARGO_BUILD) -p tensorwire-cli
	packaging/install.sh "$(C_BUILD)" "$(PREFIX)" "$(DESTDIR)"

test-c: doubles
	$(CARGO) test --workspace --locked -q --bin tensorwire-header
	rm -rf "$(C_BUILD)/ffi-tests"
	$(MAKE) install DESTDIR= PREFIX="$$(realpath -m "$(C_BUILD)/ffi-tests/prefix")"
	DOUBLES='$(DOUBLES)' ffi-tests/run.sh "$(C_BUILD)/ffi-tests/prefix" "$(C_BUILD)/ffi-tests/build"

demo-c: lib
	$(CC) -std=c99 -O2 -Wall -Wextra -Iinclude examples/c/kv_handoff.c -o "$(C_BUILD)/kv_handoff" \
		-L"$(C_BUILD)" -ltensorwire -Wl,-rpath,'$$ORIGIN'
	"$(C_BUILD)/kv_handoff"
