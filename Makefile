# Each target sets up what it needs: uv, Python 3.12, and JAX's CUDA packages if there is a GPU.
UV := $(shell uv --version >/dev/null 2>&1 && echo uv || echo .tools/bin/uv)
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -o -m1 '^[0-9]\+')
CUDA := $(if $(DRIVER),--extra $(shell [ $(DRIVER) -ge 580 ] && echo cuda13 || echo cuda12))
RUN := $(if $(DRIVER),,JAX_PLATFORMS=cpu) $(UV) run --frozen $(CUDA)
DEVELOP := $(RUN) --extra torch --extra bench --group offline

.PHONY: demo test sanitize compat lint bench uv

demo: uv
	$(RUN) --no-dev python -m pallas_kernels demo

test: uv
	$(DEVELOP) python -m pytest -n auto --maxprocesses 8 $(ARGS)
	$(if $(DRIVER),$(DEVELOP) python -m pytest -m alone)

sanitize: uv
	$(DEVELOP) python tests/sanitize.py

# What needs more downloads: SGLang's source, the newest JAX that has a CUDA plugin, and installing the package.
NEWEST := .tools/newest-jax
compat: uv
	$(UV) pip install --quiet --python 3.12 --no-deps --target .tools/sglang sglang==1.0.1
	SGLANG_SOURCE=.tools/sglang PALLAS_KERNELS_UV=$(UV) $(DEVELOP) python -m pytest -n 2 \
		tests/test_sglang_source.py tests/test_install.py
	$(UV) pip install --quiet --python 3.12 --no-config --upgrade --target $(NEWEST) 'jax[cuda13-local]'
	PYTHONPATH=$(NEWEST) $(DEVELOP) python -c 'import jax; print("JAX", jax.__version__)'
	PYTHONPATH=$(NEWEST) $(DEVELOP) python -m pytest -n 2 tests/test_compile.py tests/test_architectures.py \
		tests/test_loading.py -k '(spills and sm90 and not more) or nothing_but or sm100 and not spills or tensors_device'

lint: uv
	$(DEVELOP) ruff check .
	$(DEVELOP) ruff format --check .
	$(DEVELOP) mypy

bench: uv
	$(DEVELOP) python -m bench $(ARGS)

uv: $(filter .tools/%,$(UV))

.tools/bin/uv:
	python3 -m pip install --quiet --target .tools uv || \
		curl -LsSf https://astral.sh/uv/install.sh | UV_UNMANAGED_INSTALL=.tools/bin sh
