"""What XLA's GPU compiler makes of our calls. It compiles for two H100s that need not be present."""

import re

import jax
import numpy as np
import pytest
from jax import lax
from jax.experimental import topologies

import pallas_kernels as pk
from pallas_kernels import dispatch, drop_in
from pallas_kernels.gpu.devices import H100
from tests.fp8 import support as fp8_support
from tests.support import AUTO, COLLECTIVE, EXPLICIT, map_arrays, problem

DESCRIPTION = f"""
    platform_name: "CUDA"  device_description_str: "{H100.name}"  dnn_version_info {{ major: 9 minor: 10 }}
    gpu_device_info {{
        cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
        core_count: {H100.multiprocessors}  fpus_per_core: 128  clock_rate_ghz: 1.98
        threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
        block_dim_limit_x: {2**31 - 1}  block_dim_limit_y: 65535  block_dim_limit_z: 65535
        registers_per_block_limit: 65536  registers_per_core_limit: 65536
        shared_memory_per_block: 49152  shared_memory_per_block_optin: {H100.shared_bytes}
        shared_memory_per_core: {H100.shared_bytes + 1024}  l2_cache_size: {50 * 2**20}
        device_memory_size: {79 * 2**30}  memory_bandwidth: {3350 * 10**9}
    }}"""


@pytest.fixture
def gpus():
    with dispatch.targeting(H100, interpreted=False):
        yield topologies.get_topology_desc("two", "cuda", target_config=DESCRIPTION, topology="1x1x2").devices


def kernel_calls(program):
    return [line for line in program.splitlines() if 'custom_call_target="mosaic_gpu' in line]


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_each_gpu_launches_kernels_on_its_own_rows(gpus, kind):
    def step(scores, q, weights, requests, lengths, cache, pages):
        picks = pk.select_dense(q, weights, cache, pk.PageTable(pages, 64, requests), lengths, k=20)
        return drop_in.top_k(scores, 8), picks.slots

    def placed(spec, *arrays):
        sharding = jax.NamedSharding(jax.sharding.Mesh(gpus, ("d",), axis_types=(kind,)), spec)
        return [jax.ShapeDtypeStruct(x.shape, jax.typeof(x).dtype, sharding=sharding) for x in arrays]

    x = problem([300, 65, 7, 320], 320)
    by_row = placed(jax.P("d"), np.zeros((4, 200), np.float32), x.q, x.weights, x.table.requests, x.lengths)
    program = jax.jit(step).lower(*by_row, *placed(jax.P(), x.cache, x.table.pages)).compile().as_text()
    assert [re.search(r"= \(?\w+\[(\d+)", call)[1] for call in kernel_calls(program)] == ["2"] * 3
    assert not COLLECTIVE.search(program)


def test_a_pool_is_updated_where_it_lies_and_never_fused_with_a_slice(gpus):
    def compiled(function):
        shapes = ((3, 4, 68 * 64), np.uint8), ((3, 8, 128), np.float32), ((8,), np.int32)
        given = [jax.ShapeDtypeStruct(*x, sharding=jax.sharding.SingleDeviceSharding(gpus[0])) for x in shapes]
        return jax.jit(function, donate_argnums=0).lower(*given).compile()

    def by_layer(cache, keys, slots):
        return lax.fori_loop(0, 3, lambda i, cache: pk.store_fp4_keys(cache, keys[i], slots, layer=i), cache)

    def by_slice(cache, keys, slots):
        return lax.map(lambda x: pk.store_fp4_keys(*x, slots), (cache, keys))

    assert compiled(by_layer).memory_analysis().temp_size_in_bytes < 4 * 68 * 64
    (computation,) = filter(kernel_calls, compiled(by_slice).as_text().split("\n\n"))
    assert not re.search(r"= u8\S+ dynamic-(update-)?slice\(", computation)


@pytest.mark.parametrize("layers", [(), (3,)])
def test_fp8_pages_are_written_and_read_where_they_lie(gpus, layers):
    def step(pages, keys, slots, q, weights, table, lengths):
        layer = slots[0] if layers else None
        cache = pk.store_fp8_keys(pk.Fp8Cache(pages), keys, slots, layer=layer)
        return cache, pk.select_dense(q, weights, cache, table, lengths, layer=layer)

    x, pages = fp8_support.problem([300, 65], 320), np.empty((*layers, 9999, 132 * 64), np.uint8)
    given = pages, np.zeros((2, 128), np.float32), x.lengths, x.q, x.weights, x.table, x.lengths
    on_gpu = jax.sharding.SingleDeviceSharding(gpus[0])
    given = map_arrays(lambda x: jax.ShapeDtypeStruct(x.shape, jax.typeof(x).dtype, sharding=on_gpu), given)
    compiled = jax.jit(step, donate_argnums=0).lower(*given).compile()
    assert "score_tiles" in compiled.as_text() and compiled.memory_analysis().temp_size_in_bytes < 2**20
