"""Whole models in real engines, with our kernels and without: `python -m bench.models`."""
