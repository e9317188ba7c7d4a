"""A link's measurement, against a made-up clock."""

import pytest

from pipe.transport import speed


def test_it_finds_the_latency_and_the_bandwidth_of_a_link(monkeypatch):
    exchange = speed._exchange

    def slowed(connection, size):
        exchange(connection, size)
        return 0.02 + size / 125e6

    monkeypatch.setattr(speed, "_exchange", slowed)
    address = speed.answer_measurements("127.0.0.1", b"secret")
    with pytest.raises(OSError, match="hung up"):
        speed.measure(address, b"guess")
    assert speed.measure(address, b"secret") == pytest.approx((0.01, 125e6))
