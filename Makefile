PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
OLDEST ?= .venv-oldest
PEERS := .venv/old-peers
ON_OLDEST_TENSORDICT := tests/containers tests/kinds tests/testing

.PHONY: demo test test-oldest test-old-peers lint bench docs

demo: $(READY)
	$(BIN)/python examples/connect_four.py

test: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal

# Every test on the oldest releases. TorchRL 0.11 needs tensordict 0.11, so 0.10 gets a second run.
test-oldest: $(OLDEST)/.ready $(PEERS)/.ready
	$(OLDEST)/bin/python -m pytest -q -rs -n 2 --dist worksteal
	PYTHONPATH=$(CURDIR)/$(PEERS)/tensordict $(OLDEST)/bin/python -m pytest -q -rs $(ON_OLDEST_TENSORDICT)

# A short selection on the oldest TorchRL, tensordict and Gymnasium, with the usual torch.
test-old-peers: $(READY) $(PEERS)/.ready
	PYTHONPATH=$(CURDIR)/$(PEERS)/torchrl $(BIN)/pytest -q -n 2 --dist worksteal \
		tests/interop/test_torchrl_switch.py tests/interop/test_gymnasium_*.py
	PYTHONPATH=$(CURDIR)/$(PEERS)/tensordict $(BIN)/pytest -q -k "not compile" \
		tests/containers/test_composite.py tests/containers/test_stacked.py tests/kinds/test_non_tensor.py

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports --no-cache

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

docs: $(READY)
	$(BIN)/mkdocs build --strict

# Torch comes first, so that nothing that depends on it picks another release.
$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e ".[dev]"
	touch $@

# conda-forge has CPU builds of old torch, where pip would fetch gigabytes of CUDA.
$(OLDEST)/bin/python:
	micromamba create -q -y -p $(abspath $(OLDEST)) -c conda-forge python=3.11 pip "pytorch=2.7.0=cpu*" numpy=1.26

$(OLDEST)/.ready: pyproject.toml | $(OLDEST)/bin/python
	$(OLDEST)/bin/python -m pip install -q -e ".[dev]" torch==2.7.0 "numpy==1.26.*" "pyarrow<21" \
		torchrl==0.11.0 gymnasium==1.0.0
	touch $@

$(PEERS)/.ready:
	$(PYTHON) -m pip install -q --no-deps --no-compile --target $(PEERS)/torchrl \
		torchrl==0.11.0 tensordict==0.11.0 gymnasium==1.0.0
	$(PYTHON) -m pip install -q --no-deps --no-compile --target $(PEERS)/tensordict tensordict==0.10.0
	touch $@
