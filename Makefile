# Each target sets up what it needs: uv, Python 3.12, and JAX's CUDA packages if there is a GPU.
UV := $(shell uv --version >/dev/null 2>&1 && echo uv || echo .tools/bin/uv)
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -o -m1 '^[0-9]\+')
CUDA := $(if $(DRIVER),--extra $(shell [ $(DRIVER) -ge 580 ] && echo cuda13 || echo cuda12))
RUN := $(if $(DRIVER),,JAX_PLATFORMS=cpu) $(UV) run --frozen $(CUDA)
DEVELOP := $(RUN) --extra torch --extra bench --group offline

.PHONY: demo test lint bench uv

demo: uv
	$(RUN) --no-dev python -m pallas_kernels demo

test: uv
	$(DEVELOP) python -m pytest -n auto --maxprocesses 12 $(ARGS)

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
