"""The vLLM plugin, which `PALLAS_KERNELS_VLLM=1` turns on. Nothing here is public."""
