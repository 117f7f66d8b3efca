PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
OLDEST ?= .venv-oldest
PEERS := .venv/old-peers
# The compiler of conda-forge's torch reads CONDA_PREFIX.
OLDEST_PYTEST := CONDA_PREFIX=$(abspath $(OLDEST)) $(OLDEST)/bin/python -m pytest -q -rs -n 2 --dist worksteal
# One checks only form, and the other builds with a cold compiler.
DOCSTRINGS := tests/test_docstrings.py
ROBOT := tests/test_robot_example.py
INDUCTOR := tests/test_compile.py::test_inductor_compiles_a_masked_step

.PHONY: demo test test-release test-oldest test-old-peers lint bench docs

demo: $(READY)
	@echo "== Train an agent"
	$(BIN)/python examples/ppo.py CartPole-v1 --steps 40000 --episodes 50
	@echo "== Check a recording, which must fail for its planted faults; open demo/arm.html"
	$(BIN)/python examples/recording.py demo/arm
	$(BIN)/tensorspecs check demo/arm --spec demo/arm.json --html demo/arm.html; test $$? = 1
	@echo "== Run TorchRL code"
	$(BIN)/python -m tensorspecs.interop.torchrl examples/torchrl_rollout.py

test: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal --durations=20 --ignore $(DOCSTRINGS) --ignore $(ROBOT) --deselect $(INDUCTOR)

test-release: test-old-peers test-oldest
	SWITCH_PROGRAMS=all SB3_RUNS=all $(BIN)/pytest -q $(INDUCTOR) $(ROBOT) \
		tests/interop/test_torchrl_switch.py tests/interop/test_stable_baselines.py

# TorchRL 0.11 refuses tensordict 0.10 and Gymnasium 1.0, so those two get a run of their own.
test-oldest: $(OLDEST)/.ready $(PEERS)/.ready
	PYTHONPATH=$(CURDIR)/src $(OLDEST_PYTEST)
	PYTHONPATH=$(CURDIR)/src:$(CURDIR)/$(PEERS)/without-torchrl $(OLDEST_PYTEST) \
		tests/containers tests/kinds tests/interop/test_gymnasium_*.py

# A short selection on the oldest TorchRL, tensordict and Gymnasium, with the usual torch.
test-old-peers: $(READY) $(PEERS)/.ready
	PYTHONPATH=$(CURDIR)/$(PEERS)/with-torchrl $(BIN)/pytest -q -n 2 tests/interop/test_torchrl_switch.py
	PYTHONPATH=$(CURDIR)/$(PEERS)/without-torchrl $(BIN)/pytest -q -k "not compile" \
		tests/containers/test_composite.py tests/containers/test_stacked.py tests/interop/test_gymnasium_*.py

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --strict src
	$(BIN)/mypy --strict tests/typing/*_script.py
	$(BIN)/lint-imports --no-cache
	$(BIN)/pytest -q $(DOCSTRINGS)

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

# Every lower bound of pyproject.toml is installed exactly, but for the two that TorchRL refuses.
$(OLDEST)/.ready: pyproject.toml | $(OLDEST)/bin/python
	grep -oE '[a-z0-9-]+(\[[a-z0-9,]*\])?>=[0-9.]+' $< | sed -E 's/(\[.*\])?>=/==/' \
		| grep -vE '^(gymnasium|tensordict)=' > $(OLDEST)/bounds.txt
	$(OLDEST)/bin/python -m pip install -q -c $(OLDEST)/bounds.txt -e ".[dev]" gymnasium==1.1.0
	touch $@

$(PEERS)/.ready:
	$(PYTHON) -m pip install -q --no-deps --no-compile --target $(PEERS)/with-torchrl \
		torchrl==0.11.0 tensordict==0.11.0 gymnasium==1.1.0
	$(PYTHON) -m pip install -q --no-deps --no-compile --target $(PEERS)/without-torchrl \
		tensordict==0.10.0 gymnasium==1.0.0
	touch $@
