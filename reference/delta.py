"""Decode, verify, commit and prefill for any gate: what each reads from the pools, and what it writes there."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.records import KdaRing, KdaScratch, KdaSnapshots, KdaState
from pallas_kernels.reference import recurrence
from pallas_kernels.reference.recurrence import DIM, TAPS, Model, Tokens
from pallas_kernels.reference.rounding import widen

type State = KdaState[jax.Array]
type Scratch = KdaScratch[jax.Array]
type Layer = int | jax.Array | None

_MAX_TOKENS, _CHUNK = 64, 64


def _within(index: Any, size: Any) -> Any:
    return (index >= 0) & (index < size)


def _read(pool: jax.Array, layer: tuple[Any, ...], *index: Any) -> jax.Array:
    return jnp.asarray(pool).at[*layer, *index].get(mode="clip")


def _write(pool: jax.Array, layer: tuple[Any, ...], rows: Any, live: Any, values: jax.Array, *inner: Any) -> jax.Array:
    """Puts `values` in the live rows that exist, at the further indices `inner`."""
    count = pool.shape[len(layer)]
    rows = jnp.where(live & _within(rows, count), rows, count)
    return jnp.asarray(pool).at[*layer, rows, *inner].set(values.astype(pool.dtype), mode="drop")


def _by_tap(conv: jax.Array) -> jax.Array:
    """Windows `[..., columns, C]`, from either order."""
    return conv.mT if conv.shape[-1] < DIM else conv


def _like(pool: jax.Array, conv: jax.Array) -> jax.Array:
    """Windows in the order of a pool's."""
    return conv.mT if conv.shape[-1] != pool.shape[-1] else conv


def _layer_of(record: Any, layer: Layer) -> tuple[Any, ...]:
    return (layer,) if record.conv.ndim == (4 if isinstance(record, KdaState) else 5) else ()


def _live(slots: jax.Array, layer: Layer, state: State, *others: Scratch, skip_slot: int | None = None) -> jax.Array:
    live = _within(slots, state.conv.shape[-3])
    for record in (state, *others):
        if _layer_of(record, layer):
            live &= _within(layer, len(record.conv))
    return live if skip_slot is None else live & (slots != skip_slot)


def _load(state: State, layer: tuple[Any, ...], slots: jax.Array) -> State:
    return KdaState(_read(state.recurrent, layer, slots), _by_tap(_read(state.conv, layer, slots)))


def _store(state: State, layer: tuple[Any, ...], slots: Any, live: Any, new: State) -> State:
    conv = _write(state.conv, layer, slots, live, _like(state.conv, new.conv))
    return KdaState(_write(state.recurrent, layer, slots, live, new.recurrent), conv)


def _rows(slots: jax.Array, scratch_rows: jax.Array | None, ring_rows: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    scratch_rows = jnp.arange(len(slots)) if scratch_rows is None else scratch_rows[: len(slots)]
    return scratch_rows, slots if ring_rows is None else ring_rows[: len(slots)]


def _held(scratch: Scratch) -> int:
    held = scratch.recurrent.shape[-4] if isinstance(scratch, KdaSnapshots) else scratch.k.shape[-2]
    return min(held, scratch.conv.shape[-3])


def _by_head(ring: KdaRing[jax.Array]) -> tuple[jax.Array, ...]:
    return ring.k, ring.v, ring.log_decay, ring.beta


def spans(row_starts: jax.Array, rows: int) -> tuple[jax.Array, jax.Array]:
    """Each request's first row, and how many it has."""
    bounds = jnp.clip(jnp.asarray(row_starts), 0, rows).astype(jnp.int32)
    return bounds[:-1], jnp.maximum(bounds[1:] - bounds[:-1], 0)


class _Batch(NamedTuple):
    """Any call's tokens as `[N, T, ...]`."""

    given: Tokens
    exist: jax.Array
    rows: jax.Array | None
    """Where each lies, if they are packed."""

    @classmethod
    def of(cls, given: Tokens, row_starts: jax.Array | None, most: int) -> "_Batch":
        if row_starts is None:
            return cls(given, jnp.ones((len(given.qkv), most), bool), None)
        starts, counts = spans(row_starts, len(given.qkv))
        return cls(given, jnp.arange(most) < counts[:, None], starts[:, None] + jnp.arange(most))

    @property
    def tokens(self) -> Any:
        if self.rows is not None:
            return jax.tree.map(lambda x: _read(x, (), self.rows), self.given)
        return self.given if self.given.qkv.ndim == 3 else jax.tree.map(lambda x: x[:, None], self.given)

    def output(self, out: jax.Array, live: jax.Array) -> jax.Array:
        shape = *self.given.beta.shape, DIM
        if self.rows is None:
            return jnp.where(live[:, None, None, None], out, 0).reshape(shape)
        return _write(jnp.zeros(shape, out.dtype), (), self.rows, self.exist & live[:, None], out)


def _nothing(tokens: Tokens) -> jax.Array:
    return jnp.zeros((*tokens.beta.shape, DIM), tokens.qkv.dtype)


def verify(
    tokens: Tokens,
    model: Model,
    state: State,
    slots: jax.Array,
    scratch: Scratch,
    scratch_rows: jax.Array | None,
    ring_rows: jax.Array | None,
    layer: Layer,
    parents: jax.Array | None,
    row_starts: jax.Array | None,
) -> tuple[jax.Array, Scratch]:
    if not len(tokens.qkv):
        return _nothing(tokens), scratch
    most = min(_held(scratch), _MAX_TOKENS) if parents is None else parents.shape[1]
    batch = _Batch.of(tokens, row_starts, most := tokens.qkv.shape[1] if row_starts is None else most)
    live, start = _live(slots, layer, state, scratch), _load(state, _layer_of(state, layer), slots)
    out, snapshots, ring = recurrence.run(batch.tokens, model, start, parents)
    (rows, ring_rows), at = _rows(slots, scratch_rows, ring_rows), _layer_of(scratch, layer)

    def record(pool: jax.Array, rows: jax.Array, values: jax.Array, *heads: slice) -> jax.Array:
        return _write(pool, at, rows[:, None], live[:, None] & batch.exist, values, *heads, jnp.arange(most))

    windows = record(scratch.conv, rows, _like(scratch.conv, ring.conv))
    if isinstance(scratch, KdaSnapshots):
        return batch.output(out, live), KdaSnapshots(record(scratch.recurrent, rows, snapshots.recurrent), windows)
    pairs = zip(_by_head(scratch), _by_head(ring), strict=True)
    k, v, log_decay, beta = (record(pool, ring_rows, x.swapaxes(1, 2), slice(None)) for pool, x in pairs)
    return batch.output(out, live), KdaRing(k, v, log_decay, beta, windows)


def decode(
    tokens: Tokens,
    model: Model,
    state: State,
    slots: jax.Array,
    layer: Layer,
    token_slots: jax.Array | None,
    accepted: jax.Array | None,
    row_starts: jax.Array | None,
    skip_slot: int | None,
) -> tuple[jax.Array, State]:
    """A plain one is the case of a single token whose slot is the request's."""
    if not len(tokens.qkv):
        return _nothing(tokens), state
    if token_slots is None or accepted is None:
        token_slots, accepted = slots[:, None], jnp.ones_like(slots)
    most, at, requests = token_slots.shape[1], _layer_of(state, layer), jnp.arange(len(slots))
    batch, last = _Batch.of(tokens, row_starts, most), jnp.clip(accepted - 1, 0, most - 1)
    first_slots, inputs = jnp.asarray(token_slots)[requests, last], _by_tap(_read(state.conv, at, slots))
    live = _live(slots, layer, state, skip_slot=skip_slot) & _live(first_slots, layer, state, skip_slot=skip_slot)
    live &= last == accepted - 1
    history = inputs[requests[:, None], last[:, None] + jnp.arange(TAPS)]
    out, after, _ = recurrence.run(batch.tokens, model, KdaState(_read(state.recurrent, at, first_slots), history))
    written = live[:, None] & batch.exist
    wanted = written & _live(token_slots, layer, state, skip_slot=skip_slot)
    recurrent = _write(state.recurrent, at, token_slots, wanted, after.recurrent)
    new = jnp.concatenate([after.conv[:, 0, :-1], after.conv[:, :, -1]], 1).astype(inputs.dtype)
    inputs = jnp.where(jnp.pad(written, ((0, 0), (TAPS - 1, 0)), "edge")[..., None], new, inputs)
    return batch.output(out, live), KdaState(recurrent, _write(state.conv, at, slots, live, _like(state.conv, inputs)))


def prefill(
    tokens: Tokens,
    model: Model,
    state: State,
    slots: jax.Array,
    row_starts: jax.Array,
    has_state: jax.Array | None,
    track_slots: jax.Array | None,
    track_lengths: jax.Array | None,
    skip_slot: int | None,
    layer: Layer,
) -> tuple[jax.Array, State]:
    if not len(tokens.qkv) or not len(slots):
        return _nothing(tokens), state
    (starts, counts), at, slots = spans(row_starts, len(tokens.qkv)), _layer_of(state, layer), jnp.asarray(slots)
    counts = jnp.where(_live(slots, layer, state, skip_slot=skip_slot), counts, 0)
    goes_on = jnp.ones(len(slots), bool) if has_state is None else jnp.asarray(has_state) != 0
    first = jax.tree.map(lambda x: jnp.where(goes_on, widen(x).T, 0).T, _load(state, at, slots))
    targets = [(slots, counts)]
    if track_slots is not None and track_lengths is not None:
        is_valid = _within(track_lengths - 1, counts) & (track_lengths % _CHUNK == 0)
        is_valid &= _live(track_slots, layer, state, skip_slot=skip_slot)
        targets.insert(0, (jnp.asarray(track_slots), jnp.where(is_valid, track_lengths, 0).astype(jnp.int32)))

    def token(states: list[State], given: tuple[jax.Array, Tokens]) -> tuple[list[State], jax.Array]:
        """Each target has a state for each request, which follows its tokens up to that target's length."""
        row, mine = given
        n = _within(row - starts, counts).argmax(keepdims=True)
        out, steps, _ = recurrence.run(jax.tree.map(lambda x: x[None, None], mine), model, _load(states[-1], (), n))
        after = KdaState(steps.recurrent[:, 0], steps.conv[:, 0])
        follow = [_within(row - starts[n], lengths[n]) for _, lengths in targets]
        states = [_store(x, (), n, live, after) for x, live in zip(states, follow, strict=True)]
        return states, jnp.where(follow[-1], out[0, 0], 0)

    states, out = lax.scan(token, [first] * len(targets), (jnp.arange(len(tokens.qkv)), tokens))
    for (where, lengths), last in zip(targets, states, strict=True):
        state = _store(state, at, where, lengths > 0, last)
    return out, state


def chunks(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    g: jax.Array,
    beta: jax.Array,
    initial: jax.Array | None,
    final: jax.Array,
    row_starts: jax.Array | None,
    a_log: jax.Array | None,
    dt_bias: jax.Array | None,
    lower_bound: float | None,
    beta_limit: float | None,
    scale: float,
    normalises: bool,
    applies_gate: bool,
) -> tuple[jax.Array, jax.Array]:
    """`kda.chunks.Chunks`, for heads of any size."""
    dtype, (q, k, v, g, beta) = v.dtype, map(widen, (q, k, v, g if g.ndim == 3 else g[..., None], beta))
    q, k = (recurrence.unit(q), recurrence.unit(k)) if normalises else (q, k)
    if applies_gate:
        rate = 1 if a_log is None else jnp.exp(widen(a_log))[:, None]
        g = g + (0 if dt_bias is None else widen(dt_bias).reshape(g.shape[1:]))
        g = -rate * jax.nn.softplus(g) if lower_bound is None else lower_bound * jax.nn.sigmoid(rate * g)
    beta = beta if beta_limit is None else beta_limit * jax.nn.sigmoid(beta)
    each = len(v) // max(len(final), 1)
    starts, counts = spans(jnp.arange(len(final) + 1) * each if row_starts is None else row_starts, len(v))

    def token(row: Any, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        state = recurrence.advance(carry[1], k[row], v[row], g[row], beta[row])
        return carry[0].at[row].set(recurrence.query(state, q[row]) * scale), state

    def request(out: jax.Array, x: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        start, count, state = x
        return lax.fori_loop(start, start + count, token, (out, state)) if len(v) else (out, state)

    states = jnp.zeros_like(final) if initial is None else widen(initial)
    out, final = lax.scan(request, jnp.zeros_like(v), (starts, counts, states))
    return out.astype(dtype), final


def _on_path(parents: jax.Array, last: jax.Array) -> jax.Array:
    """`[N, T]`: whether each node is `last` or one of its ancestors."""
    nodes, requests = jnp.arange(parents.shape[1]), jnp.arange(len(parents))

    def climb(node: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        return jnp.maximum(parents[requests, node], 0), nodes == node[:, None]

    return lax.scan(climb, jnp.clip(last, 0, len(nodes) - 1).astype(jnp.int32), length=len(nodes))[1].any(0)


def kda_commit(
    state: State,
    scratch: Scratch,
    slots: jax.Array,
    accepted: jax.Array,
    *,
    scratch_rows: jax.Array | None = None,
    ring_rows: jax.Array | None = None,
    track_slots: jax.Array | None = None,
    track_steps: jax.Array | None = None,
    parents: jax.Array | None = None,
) -> State:
    (rows, ring_rows), steps = _rows(slots, scratch_rows, ring_rows), _held(scratch)
    taken = jnp.arange(steps) < accepted[:, None]
    if parents is not None:
        steps, taken = parents.shape[1], _on_path(recurrence.valid_parents(parents), accepted - 1)
    live = _within(slots, state.conv.shape[-3]) & _within(rows, scratch.conv.shape[-4])
    live &= (accepted > 0) & (accepted <= steps)
    if isinstance(scratch, KdaRing):
        live &= _within(ring_rows, scratch.k.shape[-4])
    targets = [(slots, accepted - 1, live)]
    if track_slots is not None and track_steps is not None:
        targets.insert(
            0, (track_slots, track_steps, live & (taken & (jnp.arange(steps) == track_steps[:, None])).any(1))
        )

    def after(state: State, layer: tuple[Any, ...], step: jax.Array) -> State:
        conv = _read(scratch.conv, layer, rows, step)
        if isinstance(scratch, KdaSnapshots):
            return KdaState(_read(scratch.recurrent, layer, rows, step), conv)
        k, v, decay, beta = (widen(_read(x, layer, ring_rows)) for x in _by_head(scratch))
        ring = recurrence.unit(k), v, decay if decay.ndim == v.ndim else decay[..., None], beta

        def token(t: Any, folded: jax.Array) -> jax.Array:
            advanced = recurrence.advance(folded, *(x[:, :, t] for x in ring))
            return jnp.where((taken[:, t] & (t <= step))[:, None, None, None], advanced, folded)

        return KdaState(lax.fori_loop(0, steps, token, widen(_read(state.recurrent, layer, slots))), conv)

    def in_layer(state: State, *layer: jax.Array) -> State:
        for (at, _, where), new in zip(targets, [after(state, layer, step) for _, step, _ in targets], strict=True):
            state = _store(state, layer, at, where, new)
        return state

    if state.conv.ndim == 3:
        return in_layer(state)
    return lax.fori_loop(0, len(state.conv), lambda layer, state: in_layer(state, layer), state)
