# What one real GPU can show. See docs/gpu-tests.md.

# A Python that has PyTorch with CUDA, NumPy and pytest.
export GPU_PYTHON ?= python3
# Options for pytest or for the benchmark.
GPU_ARGS ?=

GPU_LIBRARY := $(TARGET_DIR)/gpu/libtensorwire.so.1

.PHONY: gpu-library test-gpu bench-gpu test-gpu-simulated

test: test-gpu-simulated test-gpu

gpu-library: ## Build all that test-gpu and bench-gpu need into target/gpu
	$(CARGO) build --locked --release -p tensorwire-capi
	mkdir -p '$(dir $(GPU_LIBRARY))'
	strip -o '$(GPU_LIBRARY)' '$(TARGET_DIR)/release/libtensorwire.so'

# Without cargo, or with GPU_PREBUILT=1, the library that was built ahead is used as it is.
test-gpu bench-gpu: ## Test, or measure, on this machine's GPU
	@if ! reason=$$(gpu-tests/run.sh probe 2>&1); then echo "SKIPPED $@: no GPU: $$reason"; exit 0; fi; \
	if [ -z '$(GPU_PREBUILT)' ] && command -v $(CARGO) >/dev/null; then $(MAKE) gpu-library || exit; fi; \
	gpu-tests/run.sh $(@:-gpu=) '$(GPU_LIBRARY)' $(GPU_ARGS)

test-gpu-simulated: doubles ## Run the GPU tests on the doubles, and the GPU benchmark on the CPU
	$(MAKE) -s $(PY_TOOLS)/ready $(PY_TORCH)/ready
	$(CARGO) build --locked -p tensorwire-capi
	$(PY_FROM_TREE) $(PY_TOOLS)/bin/python -m pytest -q gpu-tests
	$(PY_FROM_TREE) $(PY_TORCH)/bin/python -m bench.gpu --device cpu --mib 4 --repeats 1 >/dev/null
