# What the tests of launching and of the torch.distributed backend need beyond the other Python tests.

# A PyTorch that finds backends by entry point. conda-forge builds it only for newer Pythons.
LAUNCH_TORCH := $(TARGET_DIR)/python/torch-newer

.PHONY: launchers test-distributed

setup test-python: launchers
test-full: test-distributed

# Open MPI keeps the plain names `mpirun` and `mpicc`: Debian ranks it higher.
launchers:
	@ci/setup openmpi-bin mpich iproute2 util-linux

test-distributed: ## Test the torch.distributed backend on PyTorch 2.14 or later
	@if command -v micromamba >/dev/null; then \
		$(MAKE) $(LAUNCH_TORCH)/ready && \
		TENSORWIRE_PROFILE=$(PYTHON_PROFILE) \
			$(LAUNCH_TORCH)/bin/python -m pip install --quiet --force-reinstall --no-deps . && \
		env -u PYTHONPATH -u TENSORWIRE_LIBRARY $(LAUNCH_TORCH)/bin/python -m pytest -q -m 'not full' \
			python/tests/with_torch/test_distributed.py; \
	else \
		echo "SKIPPED test-distributed: without micromamba, test-python has the newest PyTorch already"; \
	fi

$(LAUNCH_TORCH)/ready:
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix $(@D) --channel conda-forge \
		python=3.13 pip 'pytorch-cpu>=2.14' numpy pytest pytest-timeout
	touch $@
