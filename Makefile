# Each target first installs what it needs. docs/internals/testing.md describes them.
# Two workers a core, because many tests mostly wait. They take one test at a time, so that the long ones spread out.
PYTEST = .deps/venv/bin/python -m pytest -n $$((2 * $$(nproc))) --maxschedchunk=1
SUITE = $(PYTEST) -m 'not integration' $(PYTEST_FLAGS)

.PHONY: all configured docs sanitize demo test test-sanitized test-optimized test-integration test-gpu test-differential
.PHONY: test-packages fuzzers fuzz test-load test-faults pins bundle lint install wheel deb clean
.NOTPARALLEL:

all: configured
	@cmake --build build

# PACKAGED_OPENSSL=ON links the packages' OpenSSL in place of the system's, until PACKAGED_OPENSSL=OFF.
configured:
	@scripts/setup develop
	@test -f build/build.ninja || cmake --preset default $(CMAKE_FLAGS)
ifdef PACKAGED_OPENSSL
	@test $(PACKAGED_OPENSSL) = OFF || scripts/setup openssl
	@cmake --preset default -DOUTBOARD_PACKAGED_OPENSSL=$(PACKAGED_OPENSSL)
endif

sanitize:
	@scripts/setup develop
	@test -f build-sanitize/build.ninja || cmake --preset sanitize
	@cmake --build build-sanitize

fuzzers:
	@scripts/setup develop
	@scripts/setup fuzz
	@test -f build-fuzz/build.ninja || cmake --preset fuzz
	@cmake --build build-fuzz --target fuzzers

fuzz: all fuzzers
	@python3 -B tests/fuzz/fuzzers.py build-fuzz/tests/fuzz build $(or $(FUZZ_SECONDS),600) $(FUZZERS)

demo: configured
	@cmake --build build --target outboard cuda_shim test_driver example_saxpy
	@scripts/demo build

test: all sanitize fuzzers
	@scripts/setup test
	scripts/test-both $(SUITE)

test-sanitized: sanitize
	@scripts/setup test
	$(SUITE) --build-dir=build-sanitize

test-optimized: all fuzzers
	@scripts/setup test
	$(SUITE) --build-dir=build

test-integration: all sanitize
	@scripts/setup integration
	scripts/test-both $(PYTEST) -m integration $(PYTEST_FLAGS)

test-gpu: all
	@scripts/setup test
	$(SUITE) --build-dir=build --gpu --maxprocesses 8

test-differential: all
	@scripts/setup test
	PROGRAMS=$(or $(PROGRAMS),10000) TIME_LIMIT=$(or $(TIME_LIMIT),3600) \
	    .deps/venv/bin/python -m pytest tests/differential -s --build-dir=build $(PYTEST_FLAGS)

test-load: all
	@scripts/setup test
	LOAD=full .deps/venv/bin/python -m pytest tests/load -s --timeout=7200 --build-dir=build $(PYTEST_FLAGS)

test-faults: all
	@scripts/setup test
	FAULT_SHARE=$(or $(FAULT_SHARE),1) FAULT_KILLS=$(or $(FAULT_KILLS),50) FAULT_JOBS=$$((2 * $$(nproc))) \
	    .deps/venv/bin/python -m pytest tests/faults -s --build-dir=build $(PYTEST_FLAGS)

bundle: all
	@rm -rf build-bundle
	@scripts/bundle build build-bundle

lint: all
	@scripts/setup lint
	@scripts/lint build

install: all
	cmake --install build $(if $(PREFIX),--prefix '$(PREFIX)')

wheel deb:
	@scripts/setup package $(ARCH)
	@scripts/package $@ $(ARCH)

test-packages: all wheel deb
	@scripts/setup test
	@scripts/setup package aarch64
	@scripts/package wheel aarch64
	.deps/venv/bin/python -m pytest tests/install/packages.py $(PYTEST_FLAGS)

docs:
	cd api && python3 -B -m generator.cuda_docs ../docs/reference/functions.md

pins: all
	@scripts/setup test
	.deps/venv/bin/python -m pytest tests/compatibility -q --add-pins

clean:
	rm -rf build build-sanitize build-fuzz build-bundle build-libraries-* build-wheel-* build-deb-* dist
