# Each target sets up what it needs: uv, Python 3.12, and JAX's CUDA packages if there is a GPU.
UV := $(shell uv --version >/dev/null 2>&1 && echo uv || echo .tools/bin/uv)
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -o -m1 '^[0-9]\+')
CUDA := $(if $(DRIVER),--extra $(shell [ $(DRIVER) -ge 580 ] && echo cuda13 || echo cuda12))
RUN := $(if $(DRIVER),,JAX_PLATFORMS=cpu) $(UV) run --frozen $(CUDA)
DEVELOP := $(RUN) --extra transformers --extra bench --group offline

.PHONY: demo test sanitize compat lint bench bench-models uv

demo: uv
	$(RUN) --no-dev python -m pallas_kernels demo

test: uv
	$(DEVELOP) python -m pytest -n auto --maxprocesses 8 $(ARGS)
	$(if $(DRIVER),$(DEVELOP) python -m pytest -m alone)

sanitize: uv
	$(DEVELOP) python tests/sanitize.py

# What needs more downloads: SGLang, with the torch, Transformers and JAX that go with it, and installing the package.
BESIDE := .tools/beside-sglang
TEST_BESIDE := JAX_PLATFORMS=cpu CUDA_VISIBLE_DEVICES= PALLAS_KERNELS_UV=$(UV) $(BESIDE)/bin/python -m pytest -n 2
compat: uv
	$(UV) venv --quiet --clear --python 3.12 $(BESIDE)
	$(UV) pip install --quiet --no-config --python $(BESIDE) --editable . --group offline -r tests/beside-sglang.txt
	$(UV) pip install --quiet --no-config --python $(BESIDE) --no-deps sglang==1.0.1
	$(UV) pip list --quiet --python $(BESIDE) | grep -E '^(jax|sglang|torch|transformers) '
	$(TEST_BESIDE) $(patsubst %,tests/test_%.py,sglang_plugin sglang transformers bridge custom_ops dlpack install)
	$(TEST_BESIDE) tests/test_compile.py tests/test_architectures.py tests/test_loading.py \
		-k '(spills and sm90 and not more) or nothing_but or sm100 and not spills or tensors_device'

lint: uv
	$(DEVELOP) ruff check .
	$(DEVELOP) ruff format --check .
	$(DEVELOP) mypy

bench: uv
	$(DEVELOP) python -m bench $(ARGS)

# In the environment that SGLang is installed in.
bench-models:
	python -m bench.models $(ARGS)

uv: $(filter .tools/%,$(UV))

.tools/bin/uv:
	python3 -m pip install --quiet --target .tools uv || \
		curl -LsSf https://astral.sh/uv/install.sh | UV_UNMANAGED_INSTALL=.tools/bin sh
