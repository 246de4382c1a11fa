"""Attention through SGLang's real back ends, beside float32 torch. `models` runs these on its servers."""

import torch


def _assert_attends(got, q, keys, values, scale):
    want = (scale * q.float() @ keys.float().T).softmax(1) @ values.float()
    assert (got.view_as(want) - want).norm() < 0.01 * want.norm()


def over_blocks(server, layer, batch, got, q, blocks):
    """Of one batch, whose rows' queries and chosen blocks are given."""
    pool = server.runner.token_to_kv_pool
    k, v = pool.get_key_buffer(layer.layer_id)[:, 0], pool.get_value_buffer(layer.layer_id)[:, 0]
    for row, (line, position) in enumerate(zip(*batch, strict=True)):
        slots = server.table[line, : position + 1].split(128)
        slots = torch.cat([slots[block] for block in blocks[row]])
        _assert_attends(got[row], q[row], k[slots], v[slots], 128**-0.5)


def latent(server):
    """The cache is BF16 or FP8, as the server has it. SGLang's kernel for writing it needs a GPU."""
    backend, layer = server.runner.attn_backend, server.modules("RadixAttention")[0]
    cache = server.runner.token_to_kv_pool.get_key_buffer(0)[:, 0]
    keys = torch.randn(len(cache), 576).to(torch.float8_e4m3fn).bfloat16()
    if cache.itemsize == 1:
        parts = (2 * keys[:, :512]).to(torch.float8_e4m3fn), torch.full((len(cache), 4), 0.5), keys[:, 512:]
        cache.view(torch.uint8).copy_(torch.cat([x.view(torch.uint8) for x in parts], 1))
    else:
        cache.copy_(keys)
    for mode, counts in ("DECODE", [1, 1]), ("EXTEND", [2, 1]):
        with server.batch(mode, [3, 1], [2500, 36], counts) as batch, server.needing_no_new_kernel():
            lines = batch.req_pool_indices.repeat_interleave(torch.tensor(counts))
            positions = batch.positions[:, None] - 3 * torch.arange(64)
            slots = server.table[lines[:, None], positions].where(positions >= 0, -1)
            q, rope = torch.randn(len(lines), layer.tp_q_head_num, 576).bfloat16().split([512, 64], 2)
            got = backend.forward(q.contiguous(), None, None, layer, batch, False, q_rope=rope, topk_indices=slots)
        for row, picks in enumerate(slots):
            chosen = keys[picks[picks >= 0]]
            _assert_attends(got[row], torch.cat([q, rope], 2)[row], chosen, chosen[:, :512], layer.scaling)
