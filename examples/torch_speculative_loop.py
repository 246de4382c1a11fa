"""Speculative decoding of a KDA layer under one CUDA graph: verify four drafts, then commit those accepted.

The result is checked against decoding the accepted tokens one by one. Without a GPU it runs eagerly, in plain XLA.
"""

import copy

import torch

from pallas_kernels import bridge

REQUESTS, DRAFTS, HEADS, ROUNDS = 3, 4, 2, 6
CHANNELS = 3 * HEADS * 128


def main() -> None:
    torch.manual_seed(0)
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    bf16 = torch.bfloat16
    weights = bridge.KdaWeights(torch.randn(CHANNELS, 4) / 2, torch.zeros(HEADS), torch.randn(HEADS * 128) - 3)
    state = bridge.KdaState(torch.zeros(REQUESTS, HEADS, 128, 128), torch.zeros(REQUESTS, 3, CHANNELS, dtype=bf16))
    scratch = bridge.KdaSnapshots(*(x[:, None].repeat_interleave(DRAFTS, 1) for x in (state.recurrent, state.conv)))
    tokens = [torch.zeros(REQUESTS, DRAFTS, *shape, dtype=bf16) for shape in ([CHANNELS], [HEADS, 128], [HEADS])]
    qkv, gate, beta = tokens
    slots, one_by_one = torch.arange(REQUESTS), copy.deepcopy(state)
    accepted = torch.zeros_like(slots)

    def step(batch: int = REQUESTS) -> None:
        x = qkv[:batch], gate[:batch], beta[:batch]
        out, _ = bridge.kda_verify(*x, weights, state, slots[:batch], scratch, lower_bound=-5.0)
        # A model would sample here. This accepts the bonus token, and drafts for as long as an output is positive.
        accepted[:batch] = 1 + (out[:, 1:, 0, 0] > 0).cumprod(1).sum(1)
        bridge.kda_commit(state, scratch, slots[:batch], accepted[:batch])

    graph = None
    if slots.is_cuda:
        bridge.warm_up(step, [REQUESTS])
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()

    total = 0
    for _ in range(ROUNDS):
        for x in tokens:
            x.normal_()
        graph.replay() if graph else step()
        total += int(accepted.sum())
        for t in range(DRAFTS):
            live, x_t = torch.where(t < accepted, slots, -1), [x[:, t].contiguous() for x in tokens]
            bridge.kda_decode(x_t[0], x_t[1], x_t[2], weights, one_by_one, live, lower_bound=-5.0)
    torch.testing.assert_close(state.recurrent, one_by_one.recurrent)
    assert total > ROUNDS * REQUESTS and torch.equal(state.conv, one_by_one.conv)
    print(f"{total} tokens accepted in {ROUNDS} rounds, {'in a CUDA graph' if graph else 'eagerly'}")


if __name__ == "__main__":
    main()
