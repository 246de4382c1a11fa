# Each target sets up what it needs: uv, Python 3.12, and JAX's CUDA packages if there is a GPU.
UV := $(shell uv --version >/dev/null 2>&1 && echo uv || echo .tools/bin/uv)
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -o -m1 '^[0-9]\+')
NEW_DRIVER := $(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 ] && echo yes))
CUDA := $(if $(NEW_DRIVER),--extra cuda13,$(if $(DRIVER),--extra cuda12))
RUN := $(if $(DRIVER),,JAX_PLATFORMS=cpu) $(UV) run --frozen $(CUDA)
# PyPI's torch is built for CUDA 13, so with an older driver the tests leave the GPU alone.
WITH_TORCH := $(if $(NEW_DRIVER),$(RUN),JAX_PLATFORMS=cpu CUDA_VISIBLE_DEVICES= $(UV) run --frozen)
DEVELOP := $(WITH_TORCH) --extra transformers --extra bench --group offline

.PHONY: demo check test compile sanitize compat lint bench bench-models uv

demo: uv
	$(RUN) --no-dev python -m pallas_kernels demo

check: uv
	$(RUN) --no-dev python -m pallas_kernels check

test: uv
	$(DEVELOP) python -m pytest -n auto --maxprocesses 8 --dist worksteal -m 'not every_build' $(ARGS)
	$(if $(NEW_DRIVER),$(DEVELOP) python -m pytest -m alone)

compile: uv
	$(DEVELOP) python -m pytest -n auto --maxprocesses 8 --dist worksteal -m every_build tests/test_compile.py

sanitize: uv
	$(DEVELOP) python -m tests.sanitize

# What needs more downloads: SGLang and vLLM, with a torch, Transformers and JAX that go with them, and installing the package.
BESIDE := .tools/beside-sglang
TEST_BESIDE := JAX_PLATFORMS=cpu CUDA_VISIBLE_DEVICES= PALLAS_KERNELS_UV=$(UV) $(BESIDE)/bin/python -m pytest -n 2 --dist worksteal
compat: uv
	$(UV) venv --quiet --clear --python 3.12 $(BESIDE)
	$(UV) pip install --quiet --no-config --python $(BESIDE) --editable . --group offline -r tests/beside-sglang.txt
	$(UV) pip install --quiet --no-config --python $(BESIDE) --no-deps sglang==1.0.1 vllm==0.36.0
	$(UV) pip list --quiet --python $(BESIDE) | grep -E '^(jax|sglang|torch|transformers|vllm) '
	$(TEST_BESIDE) $(addprefix tests/bridge/,sglang vllm transformers) tests/test_install.py tests/test_silent_faults.py \
		$(patsubst %,tests/bridge/test_%.py,bridge custom_ops dlpack) tests/gpu/test_tiles.py tests/test_xla_programs.py
	$(TEST_BESIDE) tests/test_transformations.py tests/topk/test_drop_in.py -k '(top_k or not an_op_under) and not real_model'
	$(TEST_BESIDE) tests/test_compile.py tests/test_architectures.py tests/bridge/test_loading.py tests/gpu/test_toolchain.py \
		-k '(spills and sm90 and not more) or nothing_but or sm100 and not spills or tensors_device or launcher or launched'

lint: uv
	$(DEVELOP) ruff check .
	$(DEVELOP) ruff format --check .
	$(DEVELOP) mypy

bench: uv
	$(DEVELOP) python -m bench $(ARGS)

# In the environment that SGLang or vLLM is installed in.
bench-models:
	python -m bench.models $(ARGS)

uv: $(filter .tools/%,$(UV))

.tools/bin/uv:
	python3 -m pip install --quiet --target .tools uv || \
		curl -LsSf https://astral.sh/uv/install.sh | UV_UNMANAGED_INSTALL=.tools/bin sh
