from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from orchestrator.templates.spans import shared_length


@given(st.text("ab", max_size=9), st.text("ab", max_size=9))
def test_the_shared_length_is_that_of_the_common_prefix(one, other):
    length = shared_length(one, other)
    assert one[:length] == other[:length]
    with suppress(IndexError):
        assert one[length] != other[length]
