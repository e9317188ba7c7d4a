import threading

import numpy as np
import pytest

from pipe.errors import PipelineError
from pipe.transport.link import LinkClosed, LinkSize, wait_for
from pipe.transport.network import Network

SIZE = LinkSize(slots=3, header_bytes=100, payload_bytes=4 * 5 * 1000)


@pytest.fixture(params=["ring", "tcp"])
def link(request):
    network = Network(always_tcp=request.param == "tcp")
    listener = network.listen(SIZE, None)
    sender, receiver = network.connect(listener.address, SIZE), listener.accept()
    listener.close()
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
            sender.send(bytes([number]), matrices)
        received = [receiver.receive() for _ in sent]
        assert [header for header, _ in received] == [bytes([number]) for number in range(3)]
        np.testing.assert_equal([matrices for _, matrices in received], sent)


def test_an_oversized_message_is_refused(link):
    with pytest.raises(PipelineError, match="does not fit"):
        link[0].send(b"", [np.zeros((7, 1000), np.float32)])


def test_messages_sent_before_closing_still_arrive(link):
    sender, receiver = link
    sender.send(b"last")
    sender.close()
    assert receiver.receive() == (b"last", [])
    with pytest.raises(LinkClosed):
        receiver.receive()


def test_closing_wakes_the_receiver_and_tells_the_sender(link):
    sender, receiver = link
    threading.Timer(0.05, receiver.close).start()
    with pytest.raises(LinkClosed):
        receiver.receive()
    with pytest.raises(LinkClosed):
        while True:  # TCP learns of it from the answer to a message
            sender.send(b"")


def test_reserved_matrices_lie_in_the_links_memory_and_arrive_in_order(link):
    sender, receiver = link
    rooms = [sender.reserve([(2, 3)]) for _ in range(3)]
    assert not wait_for([receiver], block=False)
    for number, (room,) in enumerate(rooms):
        assert np.shares_memory(room, np.asarray(sender.memory))
        room[...] = number
        sender.send(b"", [room])
    for number in range(3):
        assert wait_for([receiver]) == [receiver]
        (matrix,) = receiver.receive()[1]
        assert matrix.tolist() == [[number] * 3] * 2
        assert np.shares_memory(matrix, np.asarray(receiver.memory))
    assert not wait_for([receiver], block=False)


@pytest.mark.parametrize("always_tcp", [False, True])
def test_closing_a_listener_ends_the_wait_for_a_sender(always_tcp):
    listener = Network(always_tcp=always_tcp).listen(SIZE, None)
    threading.Timer(0.05, listener.close).start()
    with pytest.raises(LinkClosed):
        listener.accept()
