import pytest

from pipe.units import ceil_div, flag_size, format_size, parse_size, round_up


@pytest.mark.parametrize(("count", "groups"), [(0, 0), (1, 1), (64, 1), (65, 2), (2**70 + 1, 2**64 + 1)])
def test_counts_round_up_exactly(count, groups):
    assert (ceil_div(count, 64), round_up(count, 64)) == (groups, 64 * groups)


@pytest.mark.parametrize(
    ("size", "text"), [(512, "0.5 KiB"), (1 << 20, "1.0 MiB"), (3 << 29, "1.50 GiB"), (1 << 40, "1.00 TiB")]
)
def test_a_printed_size_reads_back(size, text):
    assert format_size(size) == text
    assert parse_size(text, "--ram") == size


def test_a_size_for_a_flag_is_never_too_small():
    assert [flag_size(size) for size in (1, 1 << 20, (1 << 20) + 1)] == ["1KiB", "1024KiB", "2MiB"]
