import email.utils
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ding_rlhf.net.retries import retry_after


def test_retry_after_may_be_a_date():
    assert retry_after({"retry-after": email.utils.formatdate(time.time() + 60, usegmt=True)}) == pytest.approx(
        60, abs=5
    )
    assert retry_after({"retry-after": "Sun Nov  6 08:49:37 1994"}) == 0


@given(st.text() | st.floats().map(str))
def test_any_retry_after_is_a_finite_wait_or_none(text):
    wait = retry_after({"retry-after": text})
    assert wait is None or 0 <= wait < float("inf")
