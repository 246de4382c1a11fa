"""What kernels are built from and launched by.

A kernel is a `plgpu.kernel` body written per thread: every traced scalar is one register of one CUDA thread,
and `pl.when` and loops may diverge. The operations that Pallas lacks (`lanes`, `memory`, `floats`,
`packed`, `tensor_core`) are inline PTX, each with a NumPy twin for `interpreter`.
"""
