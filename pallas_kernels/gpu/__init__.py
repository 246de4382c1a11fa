"""What kernels are built from and launched by. There are two kinds, and both are `plgpu.kernel` bodies.

Per thread (`kernel`): every traced scalar is one register of one CUDA thread, and `pl.when` and loops may diverge. The
operations that Pallas lacks (`lanes`, `memory`, `floats`, `packed`, `eight_bit`, `tensor_core`) are inline PTX, each
with a NumPy twin for `interpreter`.

In tiles (`tiles`): stock Pallas, with refs, TMA copies, barriers and `wgmma`. `tile_interpreter` runs those.

An op starts either kind through a `launcher.Launcher`. A CUDA thread block is always called a CTA here, because a
"block" is a run of positions.
"""
