"""Kimi Delta Attention: its gates, and its public functions. The kernels are in `delta`."""
