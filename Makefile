PYTHON ?= python3
VENV ?= .venv
export DEVICE ?= cpu
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder --quiet
# What the compilers and mypy keep between runs. Name an empty folder for a cold run.
export RLNN_TEST_CACHE ?= .cache

export LLAMA_SERVER ?= $(abspath $(VENV))/llama/bin/llama-server

.PHONY: bench-llama-cpp run test quick-tests test-all test-verl test-tunix test-trl test-llama-cpp test-vllm-schema test-installs test-lowest test-newest on-gpu test-gpu lint bench audit

run: $(VENV)/.run
	$(BIN)/rlnn train ppo --env CartPole-v1 $(ARGS)

# Side by side, since mypy would leave a core idle.
test: $(VENV)/.dev
	@$(MAKE) --no-print-directory --jobs 2 lint quick-tests

quick-tests: $(VENV)/.dev
	$(PYTEST) -m 'not slow' --quick

test-all: lint $(VENV)/.slow
	$(PYTEST)

# verl pins other versions of transformers and tensordict, so it has its own environment.
test-verl: $(VENV)-verl/.ready
	$(VENV)-verl/bin/pytest --quiet --noconftest tests/apart/test_verl.py

# tunix needs an older safetensors, and brings over a hundred packages.
test-tunix: $(VENV)-tunix/.ready
	$(VENV)-tunix/bin/python tests/support/isolated.py \
		$(VENV)-tunix/bin/pytest --quiet --noconftest tests/apart/test_tunix.py

# The adapter serves two minor versions of TRL. This is the one that constraints.txt does not pin.
OTHER_TRL := 1.21.0
test-trl: $(VENV)/trl-$(OTHER_TRL)/.ready
	PYTHONPATH=$(abspath $(<D))$${PYTHONPATH:+:$$PYTHONPATH} $(BIN)/pytest --quiet tests/integrations/test_trl.py

# Where a network namespace can be made, the server has nothing but loopback.
test-llama-cpp: $(VENV)/.dev $(LLAMA_SERVER)
	PYTHONPATH=tests/apart:tests/support $(BIN)/python tests/support/isolated.py \
		$(BIN)/pytest --quiet --noconftest tests/apart/test_llama_cpp.py

bench-llama-cpp: $(VENV)/.dev $(LLAMA_SERVER)
	$(BIN)/python tests/apart/llama_server.py $(BIN)/python benchmarks/addition.py torch --set
	$(BIN)/python tests/apart/llama_server.py $(BIN)/python benchmarks/addition.py torch --set max_staleness=2

test-vllm-schema: $(VENV)/vllm/.ready
	VLLM_NO_USAGE_STATS=1 PYTHONPATH=$(VENV)/vllm:tests/support $(BIN)/python tests/support/isolated.py \
		$(BIN)/pytest --quiet --noconftest tests/apart/test_vllm_schema.py

test-installs:
	$(PYTHON) tests/apart/installs.py
	$(PYTHON) tests/apart/installs.py hosts
	$(PYTHON) tests/apart/installs.py extras

test-lowest:
	$(PYTHON) tests/apart/installs.py lowest

# With no pins, so that it shows what the next install would break.
BACKENDS ?= torch jax mlx
test-newest:
	micromamba create --yes --quiet --prefix $(abspath $(VENV))-newest --channel conda-forge --override-channels python pip
	$(VENV)-newest/bin/pip install --quiet --editable ".[$$(echo $(BACKENDS) | tr ' ' ,),train,conformance]"
	for backend in $(BACKENDS); do $(VENV)-newest/bin/rlnn conform $$backend $(ARGS) || exit; done

# This and `make bench DEVICE=cuda` need CUDA builds of Torch and JAX in the environment.
test-gpu: $(VENV)/.dev
	$(BIN)/rlnn conform torch --device cuda
	$(BIN)/rlnn conform jax --device cuda
	XLA_PYTHON_CLIENT_PREALLOCATE=false DEVICE=cuda $(BIN)/pytest --quiet --noconftest tests/apart/test_gpu.py

on-gpu: DEVICE = cuda
on-gpu: $(VENV)/.bench
	$(BIN)/python benchmarks/on_gpu.py $(VENV)/on-gpu $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --cache-dir $(RLNN_TEST_CACHE)/mypy
	$(BIN)/lint-imports --no-logo

ifeq ($(DEVICE),cpu)
bench: $(VENV)/.bench $(VENV)-verl/.ready
	$(BIN)/python benchmarks/gae.py
	$(BIN)/python benchmarks/torchrl_ppo.py
	$(BIN)/python benchmarks/estimators.py
	$(VENV)-verl/bin/python -W ignore benchmarks/against_verl.py
	$(BIN)/python benchmarks/linear_log_probs.py
	$(BIN)/python benchmarks/classic_control.py
	$(BIN)/python benchmarks/sampling.py torch
	$(BIN)/python benchmarks/sampling.py mlx
	$(BIN)/python benchmarks/language_updates.py grpo trl torch
	$(BIN)/python benchmarks/language_updates.py sft trl-rows torch
	$(BIN)/python benchmarks/language_updates.py dpo trl-rows torch
	$(BIN)/python benchmarks/startup.py
else
bench: export XLA_PYTHON_CLIENT_PREALLOCATE := false
bench: $(VENV)/.bench
	$(BIN)/python benchmarks/gpu_gae.py
	$(BIN)/python benchmarks/gpu_loss.py
endif

PEERS ?= trl verl openrlhf sb3 torchrl tianshou rlax rlox
APART := verl openrlhf tianshou
environment_of = $(if $(filter $1,$(APART)),$(VENV)-$1,$(VENV))

audit: $(PEERS:%=audit-%)

.PHONY: $(PEERS:%=audit-%)

$(APART:%=audit-%): audit-%: $(VENV)-%/.ready

# An audit that finds a fault exits with 1. The tests then reproduce each on the peer alone.
$(PEERS:%=audit-%): audit-%: $(VENV)/.bench
	@mkdir -p $(VENV)/audits
	$(BIN)/rlnn audit $* --python $(call environment_of,$*) --json $(VENV)/audits/$*.json || [ $$? = 1 ]
	AUDIT=$(VENV)/audits/$*.json $(call environment_of,$*)/bin/pytest --quiet --noconftest tests/apart/test_audit_$*.py

$(BIN)/pip:
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("rlnn needs Python 3.11 or later: run make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing rlnn with PyTorch into $(VENV)"
	$(PIP) --editable '.[torch,train]'
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing rlnn with every backend into $(VENV)"
	$(PIP) --editable '.[dev]'
	@touch $@

# gymnax 1 pins an older Gymnasium, so it lies in a folder of its own.
$(VENV)/.slow: tests/requirements.txt $(VENV)/.dev
	@echo "Installing the simulators, trackers and exporters that the slow tests use"
	$(PIP) --requirement tests/requirements.txt --editable '.[envpool,gymnax,onnx,trackio,video,wandb]'
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/gymnax-1 gymnax==1.0.1
	@touch $@

$(LLAMA_SERVER):
	micromamba create --yes --quiet --prefix $(abspath $(VENV))/llama --channel conda-forge --override-channels 'llama.cpp=9222=cpu*'

$(VENV)/trl-$(OTHER_TRL)/.ready: $(VENV)/.dev
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(@D) trl==$(OTHER_TRL)
	@touch $@

# Its kernels need CUDA, and its request classes need only these.
$(VENV)/vllm/.ready: $(VENV)/.dev
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(@D) vllm==0.35.0 annotated-doc cachetools \
		cbor2 cloudpickle distro fastapi jiter msgspec openai openai-harmony prometheus-client \
		py-cpuinfo pybase64 pyzmq sniffio starlette
	@touch $@

$(VENV)/.bench: benchmarks/requirements.txt $(VENV)/.dev
	$(PIP) --requirement benchmarks/requirements.txt
	@touch $@

$(VENV)-verl/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)-verl
	$(VENV)-verl/bin/pip install --quiet $$(grep ^torch== constraints.txt) verl==0.9.1 cachetools fastapi uvicorn pytest --editable '.[torch]'
	@touch $@

$(VENV)-tunix/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)-tunix
	$(VENV)-tunix/bin/pip install --quiet $$(grep -E '^(jax|jaxlib|flax|optax|google-tunix)==' constraints.txt) pytest --editable '.[tunix]'
	@touch $@

# Its dependencies need CUDA, and its maths needs only Torch.
$(VENV)-openrlhf/.ready: constraints.txt
	$(PYTHON) -m venv $(VENV)-openrlhf
	$(VENV)-openrlhf/bin/pip install --quiet --constraint constraints.txt torch numpy pytest
	$(VENV)-openrlhf/bin/pip install --quiet --no-deps openrlhf==0.11.2
	@touch $@

# Tianshou pins an older pandas than TRL's datasets installs.
$(VENV)-tianshou/.ready: constraints.txt
	$(PYTHON) -m venv $(VENV)-tianshou
	$(VENV)-tianshou/bin/pip install --quiet --constraint constraints.txt torch tianshou==2.1.0 pytest
	@touch $@

include docs.mk
