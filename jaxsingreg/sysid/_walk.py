"""Walk a recursion through time, skipping the stretches in which it has settled. In lanes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core.arithmetic import indices
from .._core.batching import even_split
from .._core.factor import loop, row_at, set_row

# XLA drops a result that nobody reads from a plain loop, but not from nested ones. So
# those fill a block of this many steps, and a plain loop copies it out.
_BLOCK = 512
# Where the series changes sooner than this, shortcuts cost less than settling would.
_BUSY = 128


class Taken(NamedTuple):
    """What a step found, and the next state.

    Attributes
    ----------
    settled
        Whether the step left the state as it was.
    easy
        Whether a shortcut is accurate for this step.
    """

    found: Any
    state: Any
    settled: Array
    easy: Array


Step = Callable[[Any, Any], Taken]


class _Place(NamedTuple):
    """Where a walk stands. A block that one step filled serves again up to `good_until`."""

    t: Array
    state: Any
    settled: Array
    stored: Any
    good_until: Array


def walk(
    step: Step, state: Any, series: Any, limit: int | None, shortcut: Step | None = None
) -> tuple[Any, Any, Array]:
    """`lax.scan` of `step(state, row)`: all it found, the last state, and whether that settled.

    With a `limit`, the series has one row, which is repeated at most that often.
    """
    length = len(jax.tree.leaves(series)[0])
    stop = length if limit is None else limit
    blocks, size = even_split(length, _BLOCK)
    next_change = _next_change(series, length, stop)
    busy = next_change - indices(length, 1) < _BUSY
    step = jax.jit(step)

    def rows_at(index: Array) -> Any:
        return jax.tree.map(lambda a: row_at(a, index), series)

    # This call is never run: it gives the shapes.
    example = step(state, rows_at(jnp.int32(0)))

    def room(rows: int) -> Any:
        return jax.tree.map(lambda a: jnp.zeros_like(a, shape=(rows, *a.shape)), example.found)

    def block(first: Array, end: Array, now: _Place) -> _Place:
        def store(stored: Any, t: Array, found: Any) -> Any:
            return jax.tree.map(lambda rows, new: set_row(rows, t - first, new), stored, found)

        def hurry(now: tuple) -> tuple:
            assert shortcut is not None
            t, state, _, stored = now
            taken = shortcut(state, rows_at(t))
            easy = taken.easy.all()
            state = jax.tree.map(lambda new, old: jnp.where(easy, new, old), taken.state, state)
            return t + easy.astype(t.dtype), state, easy, store(stored, t, taken.found)

        def advance(now: _Place) -> _Place:
            index = jnp.minimum(now.t, length - 1)
            found, state, settled, easy = step(now.state, rows_at(index))
            # Once settled, every step is the same until the series changes.
            until = jnp.where(settled.all(), row_at(next_change, index), now.t + 1)
            t = jnp.minimum(until, end)
            stored = lax.fori_loop(
                index, jnp.minimum(t, length), lambda row, a: store(a, row, found), now.stored
            )
            if shortcut is not None:
                t, state, _, stored = lax.while_loop(
                    lambda s: s[2] & (s[0] < end) & row_at(busy, s[0]),
                    hurry,
                    (t, state, easy.all(), stored),
                )
            return _Place(t, state, settled, stored, jnp.where(now.t + size <= end, until, 0))

        now = now._replace(t=jnp.where(now.good_until < end, first, end))
        return lax.while_loop(lambda now: now.t < end, advance, now)

    zero = jnp.int32(0)
    start = _Place(zero, state, jnp.zeros_like(example.settled), room(size), zero)
    if blocks == 1:
        last = block(zero, jnp.int32(stop), start)
        return last.stored, last.state, last.settled

    def copy_out(index: Array, carry: tuple[Any, _Place]) -> tuple[Any, _Place]:
        # The first block is the short one, and the second overwrites its spare rows.
        end = length - (blocks - 1 - index) * size
        first = jnp.maximum(end - size, 0)
        now = block(first, end, carry[1])

        def paste(whole: Array, part: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(
                whole, part, first, 0, allow_negative_indices=False
            )

        return jax.tree.map(paste, carry[0], now.stored), now

    found, last = loop(blocks, copy_out, (room(length), start))
    return found, last.state, last.settled


def _next_change(series: Any, length: int, stop: int) -> Array:
    """For each row, the first later one that differs from it, or `stop`."""
    time = indices(length, 1)
    changes = jnp.zeros_like(time[1:], bool)
    for a in jax.tree.leaves(series):
        changes |= (a[1:] != a[:-1]).any(range(1, a.ndim))
    later = jnp.append(jnp.where(changes, time[1:], stop), jnp.int32(stop))
    return lax.cummin(later, reverse=True)
