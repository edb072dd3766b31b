import numba
import numpy as np
import pytest
from numba.core.errors import TypingError

from cellfacet._core.parallel.vectors import VECTOR, add_vector


@numba.njit
def compiled(target, at, weight, source, start):
    add_vector(target, at, weight, source, start)


@pytest.mark.parametrize("add", [add_vector, compiled])
def test_one_vector_is_added_at_any_place_and_nothing_beside_it(add):
    target = np.ones((3, 10), np.float32)
    add(target, np.uint64(3), np.float32(0.5), np.arange(40, dtype=np.float32), np.uint64(7))
    expected = np.ones(30)
    expected[3 : 3 + VECTOR] += np.arange(7, 7 + VECTOR) / 2
    np.testing.assert_array_equal(target.ravel(), expected)


@pytest.mark.parametrize("target", [np.ones(32), np.ones(64, np.float32)[::2]])
def test_a_kernel_refuses_arrays_that_it_would_misread(target):
    with pytest.raises(TypingError):
        compiled(target, np.uint64(0), np.float32(1), np.ones(32, np.float32), np.uint64(0))
