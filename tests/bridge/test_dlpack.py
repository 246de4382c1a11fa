import jax
import jax.numpy as jnp
import pytest
import torch

from pallas_kernels import bridge
from tests.support import DEVICE, run_python

DELAY_CYCLES = 3 * 10**6


@jax.jit
def slow_identity(x):
    """Takes a few milliseconds on a GPU before it reads `x`."""
    busy = jnp.full((4096, 4096), x[0] * 0 + 1)
    for _ in range(8):
        busy = busy @ busy / 4096
    return x * busy[0, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8, torch.int32])
def test_memory_is_shared_both_ways(dtype):
    tensor = torch.ones(4, 1, 64, dtype=dtype, device=DEVICE)
    assert bridge.to_jax(tensor).unsafe_buffer_pointer() == tensor.data_ptr()
    array = bridge.to_jax(tensor) + 1
    back = bridge.to_torch(array)
    assert back.data_ptr() == array.unsafe_buffer_pointer() and back.dtype == dtype and (back == 2).all()


def test_wrap_shares_every_tensor_of_a_pytree():
    a, b = torch.ones(64, device=DEVICE), torch.ones(64, device=DEVICE)

    @bridge.wrap
    def function(pair, *, factor):
        total = (pair[0] + pair[1]) * factor
        return {"total": total, "addresses": [x.unsafe_buffer_pointer() for x in (*pair, total)]}

    result = function((a, b), factor=3)
    assert result["addresses"] == [a.data_ptr(), b.data_ptr(), result["total"].data_ptr()]
    assert (result["total"] == 6).all()


@pytest.mark.parametrize(
    ("view", "reason"),
    [(lambda x: x[:, :8], "not contiguous"), (lambda x: x.flatten()[1:], "multiple of"), (torch.Tensor.long, "int64")],
)
def test_nothing_is_copied_unless_asked(view, reason):
    tensor = view(torch.arange(64.0, device=DEVICE).view(4, 16))
    with pytest.raises(ValueError, match=f"tensor .*{reason}.*copy=True"):
        bridge.to_jax(tensor)
    with pytest.raises(ValueError, match=rf"kwargs\['x'\] .*{reason}"):
        bridge.wrap(lambda x: x)(x=tensor)
    assert bridge.to_jax(tensor, copy=True).tolist() == tensor.tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["direct", "dlpack", "wrap"])
def test_stream_order(path):
    def call(x):
        if path == "wrap":
            return bridge.wrap(lambda x: jnp.argmax(x, 1, keepdims=True))(x)
        return bridge.top_k(x, 1, implementation="pallas" if path == "direct" else "xla")

    answers = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for i in range(200):
            x = torch.zeros(1, 4096, device="cuda")
            torch.cuda._sleep(DELAY_CYCLES)
            x[:, i].fill_(1)
            out = call(x)
            x[:, -1].fill_(2)
            del x
            answers.append(out.clone())
    torch.cuda.synchronize()
    assert torch.cat(answers).flatten().tolist() == list(range(200))


@pytest.mark.gpu
def test_memory_outlives_the_other_sides_queued_work():
    slow_identity(jnp.ones(2**18)).block_until_ready()
    results = []
    for i in range(10):  # Torch may not reuse a dropped tensor that JAX has yet to read.
        results.append(slow_identity(bridge.to_jax(torch.full((2**18,), float(i), device="cuda"))))
        torch.full((2**18,), -1.0, device="cuda")
    assert [float(x[-1]) for x in results] == list(range(10))
    results = []
    for i in range(10):  # Nor JAX a dropped array that torch has yet to read.
        tensor = bridge.to_torch(jnp.full(2**18, float(i)))
        torch.cuda._sleep(10 * DELAY_CYCLES)
        results.append(tensor.clone())
        del tensor
        jnp.full(2**18, -1.0).block_until_ready()
    assert [float(x[-1]) for x in results] == list(range(10))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_capture_is_refused_clearly():
    x = torch.ones(1, 8, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="a CUDA graph cannot capture"):
        bridge.top_k(x, 1, implementation="xla")


@pytest.mark.gpu
def test_a_tensor_from_jax_may_be_dropped_during_a_capture():
    held, x = [bridge.to_torch(jax.numpy.ones(4))], torch.zeros(4, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        held.clear()
        x += 1
    graph.replay()
    assert x.tolist() == [1] * 4


def test_python_may_exit_while_jax_still_uses_a_tensor():
    script = f"""
import jax, torch
from pallas_kernels import bridge
from pallas_kernels.bridge import dlpack
square = jax.jit(lambda x: x @ x)
for _ in range(2):
    square(bridge.to_jax(torch.ones(1000, 1000, device="{DEVICE}")))
dlpack._await_dropped()
print("held:", len(dlpack._dropped))
square(bridge.to_jax(torch.ones(1000, 1000, device="{DEVICE}")))
"""
    assert "held: 0" in run_python("-c", script)
