"""Loops over items see their own writes."""

import pytest
from array_oracle import Both


@pytest.mark.parametrize(
    "loop",
    [
        "for at, x in enumerate(v[:-1]): v[at + 1] += x",
        "for row in a.T: row += a[:, 0]",
        "for at, x in enumerate(a.flat): a.flat[(at + 1) % 6] += x",
        "for (i, j), x in np.ndenumerate(a.T): a[j, (i + 1) % 3] += x",
        "for x in np.nditer(a[:, ::-2], op_flags=['readwrite']): x[...] = 2 * x + a[0, 2]",
        "for x, y in np.nditer([a, v[:3]]): v[2] += x * y",
        "for x in np.nditer(a, ['external_loop'], ['readwrite'], order='F'): x *= x[0]",
        "for x in np.nditer(a, ['buffered'], op_dtypes=complex): v[0] += abs(x)",
        "it = np.nditer(a, ['multi_index'], ['readwrite'])\n"
        "while not it.finished: a[it.multi_index] += 1; it[0] = it[0] * 2; it.iternext()",
        "with np.nditer([a, None]) as it:\n for x, y in it: y[...] = x * x\n a = it.operands[1]",
    ],
)
def test_a_loop_that_writes(ctx, loop):
    both = Both("v = np.arange(1.0, 7); a = v.reshape(2, 3).copy()")
    assert both.run(loop) is None
    both.check("v, a")
