# Every target does its own set-up. `make run ARGS=...` passes flags on, and so do test, integration, bench and chaos.
.PHONY: install run test quick integration lint docs parity parity-quick oldest slow bench bench-small plans gpu-check chaos pins

BIN := .venv/bin
PARITY := .venv-parity/bin
SETUP := pyproject.toml $(wildcard requirements/*.txt)
PYTEST := -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal
QUICK := -m "not slow and not integration and not end_to_end" --ignore=tests/parity
OLDEST := checkpoints config core data/readers data/streams models/kernels models/test_nnx.py system/test_runtime.py \
	test_optim.py train/test_accumulate.py train/test_loop.py train/test_step.py writers \
	data/chat/test_tokenizer.py data/chat/test_tool_calls.py export/test_pushing.py hf/test_hub.py models/test_families.py

# With tiny models most of the time is compilation, and these halve it.
FAST_COMPILE := --xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true --xla_cpu_parallel_codegen_split_count=1
TESTS := test quick integration parity parity-quick oldest
$(TESTS): export XLA_FLAGS += $(FAST_COMPILE)
$(TESTS): export JAX_TRACEBACK_IN_LOCATIONS_LIMIT := 0
# The tests launch many processes, and each would compile the package's source again.
unexport PYTHONDONTWRITEBYTECODE

install: .venv/installed

.venv/installed: $(SETUP)
	scripts/make_venv .venv test,lint,docs$(EXTRAS:%=,%) 3.13 3.12 3.11
	touch $@ .venv/bare

# Training needs none of the tools for testing.
.venv/bare: $(SETUP)
	scripts/make_venv .venv "$(EXTRAS)" 3.13 3.12 3.11
	touch $@

# The extras that only some targets need. The chips' compilers are large, and exist for Linux only.
.venv/plan-gpu .venv/plan .venv/cuda: .venv/installed
	scripts/make_venv .venv $(@F)
	touch $@

# This uses Python 3.11 if it is installed, so that the tests also run on the lowest version of every dependency.
.venv-parity/installed: $(SETUP)
	scripts/make_venv .venv-parity test,parity$(EXTRAS:%=,%) 3.11 3.13 3.12
	touch $@

.venv-kauldron/installed: experiments/benchmark/kauldron.txt | .venv/installed
	$(BIN)/python -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check -r $<
	touch $@

# Other versions of a few packages, in a folder of an environment. On PYTHONPATH they hide the environment's own.
define overlay
	rm -rf $(@D) && mkdir $(@D)
	$(<D)/bin/python -m pip install --quiet --disable-pip-version-check --no-deps --target $(@D) -r requirements/$(1).txt
	touch $@
endef

# Exports must load in the previous transformers too.
.venv-parity/transformers-4/installed: .venv-parity/installed
	$(call overlay,transformers4)

# The parity tests need a recent transformers to compare with, but training does not.
.venv-parity/oldest-hub/installed: .venv-parity/installed
	$(call overlay,oldest_hub)

# Linen models must train on the newest JAX, even while NNX and our GPU kernels can't.
.venv/newest-jax/installed: .venv/installed
	$(call overlay,newest_jax)

run: .venv/bare
	$(BIN)/python -m trainer.main --cfg=configs/first_run.py $(ARGS)

test: install
	$(BIN)/python $(PYTEST) -m "not slow and not integration" --ignore=tests/parity $(ARGS)

integration: install .venv/newest-jax/installed $(if $(filter Linux,$(shell uname)),.venv/plan-gpu)
	$(BIN)/python $(PYTEST) -m "integration and not slow" --ignore=tests/parity $(ARGS)

quick: install
	$(BIN)/python $(PYTEST) $(QUICK)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

docs: install
	$(BIN)/python -m scripts.build_docs

parity: .venv-parity/installed .venv-parity/transformers-4/installed
	$(PARITY)/python $(PYTEST) tests/parity $(ARGS)

parity-quick: .venv-parity/installed
	$(PARITY)/python $(PYTEST) $(QUICK) $(ARGS)

# The quick tests that depend most on the libraries' versions. The parity tests cover the models on those versions.
# The newer huggingface-hub has a plugin for pytest, which would be looked for in the older one.
oldest: .venv-parity/oldest-hub/installed
	PYTHONPATH=$(abspath $(<D)) $(PARITY)/python $(PYTEST) -p no:huggingface_hub $(QUICK) $(addprefix tests/,$(OLDEST))

slow: .venv-parity/installed
	$(PARITY)/python -m pytest -m slow $(ARGS)

bench: install .venv-parity/installed
	$(BIN)/python experiments/benchmark/compare.py --trl_python=$(PARITY)/python $(ARGS)

bench-small: install .venv-kauldron/installed
	$(BIN)/python experiments/benchmark/small_steps.py --kauldron_python=.venv-kauldron/bin/python $(ARGS)

plans: .venv/plan
	$(BIN)/python -m pytest -m slow tests/planning
	$(BIN)/python -m pytest -m "" experiments/plans
	$(BIN)/python experiments/plans/compile_plans.py $(ARGS)

# With PYTHON=python it uses that interpreter's own JAX, and its TRL if it has one. It then installs nothing.
gpu-check: $(if $(PYTHON),,.venv/cuda)
	PYTHONPATH=.:$$PYTHONPATH $(or $(PYTHON),$(BIN)/python) experiments/gpu_check/check_gpu.py $(ARGS)

chaos: install
	$(BIN)/python experiments/chaos/break_often.py $(ARGS)

# After upgrading packages in both environments. torch is pinned without the name of its build.
pins:
	$(BIN)/pip freeze --exclude-editable > requirements/py312.txt
	$(PARITY)/pip freeze --exclude-editable | sed 's/+cpu$$//' > requirements/py311.txt
