import threading

import numpy as np
import pytest

from pipe.errors import PipelineError
from pipe.transport.link import LinkClosed, LinkSize
from pipe.transport.ring import RingListener, RingSender


@pytest.fixture
def link():
    listener = RingListener()
    sender = RingSender(listener.address, LinkSize(slots=3, header_bytes=100, payload_bytes=4 * 5 * 1000))
    receiver = listener.accept()
    yield sender, receiver
    sender.close()
    receiver.close()


def test_a_full_ring_keeps_every_message_whole_round_after_round(link):
    sender, receiver = link
    rng = np.random.default_rng(0)
    for _ in range(5):
        sent = [
            [rng.random((rows, 993), np.float32), rng.random((rows, 7), np.float32)] for rows in (5, 1, 4)
        ]
        for number, matrices in enumerate(sent):
            sender.send({"number": number}, matrices)
        received = [receiver.receive() for _ in sent]
        assert [header for header, _ in received] == [{"number": number} for number in range(3)]
        np.testing.assert_equal([matrices for _, matrices in received], sent)


def test_an_oversized_message_is_refused(link):
    with pytest.raises(PipelineError, match="does not fit"):
        link[0].send({}, [np.zeros((7, 1000), np.float32)])


def test_messages_sent_before_closing_still_arrive(link):
    sender, receiver = link
    sender.send({"last": True})
    sender.close()
    assert receiver.receive() == ({"last": True}, [])
    with pytest.raises(LinkClosed):
        receiver.receive()


def test_closing_wakes_the_receiver_and_tells_the_sender(link):
    sender, receiver = link
    threading.Timer(0.05, receiver.close).start()
    with pytest.raises(LinkClosed):
        receiver.receive()
    with pytest.raises(LinkClosed):
        sender.send({})
