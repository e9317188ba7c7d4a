"""Only a TCP link has to mind strangers, partial writes and lengths that it did not choose."""

import socket
import struct
import threading
from contextlib import ExitStack, closing, suppress
from urllib.parse import urlsplit

import numpy as np
import pytest

from pipe.errors import InputError, PipelineError
from pipe.settings.sampling import SamplingParams
from pipe.transport import handshake, tcp
from pipe.transport.link import LinkClosed, LinkSize, MalformedMessage, wait_for
from pipe.transport.network import LINKS, Network
from tests.support.pipelines import PROMPT, answer, start

SIZE = LinkSize(slots=3, header_bytes=100, payload_bytes=4096)
NETWORK = Network(always_tcp=True)


@pytest.fixture
def listener():
    with closing(NETWORK.listen(SIZE, None)) as listener:
        yield listener


def dial(listener):
    return socket.create_connection(("127.0.0.1", urlsplit(listener.address).port), 60)


def until_closed(connection):
    heard = b""
    with suppress(ConnectionResetError):
        while more := connection.recv(4096):
            heard += more
    return heard


def still_links(listener):
    with closing(NETWORK.connect(listener.address, SIZE)) as sender, closing(listener.accept()) as receiver:
        sender.send(b"a")
        return receiver.receive() == (b"a", [])


@pytest.mark.parametrize("stray", [bytes(64), b"GET / HTTP/1.1\r\n" + b"Host: x\r\n" * 400])
def test_stray_bytes_close_that_connection_and_nothing_else(listener, stray):
    with dial(listener) as stranger:
        stranger.sendall(stray)
        assert len(until_closed(stranger)) <= 32  # the challenge
    assert still_links(listener)


def test_silent_connections_keep_no_sender_waiting(listener):
    with ExitStack() as stack:
        strangers = [stack.enter_context(dial(listener)) for _ in range(handshake.MAX_PENDING + 5)]
        strangers[-1].sendall(b"half")
        assert still_links(listener)
        assert all(len(until_closed(stranger)) == 32 for stranger in strangers)


def test_a_silent_connection_is_closed_in_time(listener, monkeypatch):
    monkeypatch.setattr(handshake, "HANDSHAKE_SECONDS", 0.05)
    with dial(listener) as stranger:
        assert len(until_closed(stranger)) == 32
    monkeypatch.undo()
    assert still_links(listener)


def test_another_launch_or_epoch_is_turned_away(listener):
    earlier = listener.address.rpartition("/")[0] + "/0123456789abcdef"
    for network, address in ((Network(), listener.address), (NETWORK, earlier)):
        with pytest.raises(PipelineError, match=r"could not open a link to 127\.0\.0\.1"):
            network.connect(address, SIZE)
    assert still_links(listener)


def test_a_listener_without_the_secret_neither_learns_it_nor_gets_a_link():
    heard = []

    def pretend():
        with port.accept()[0] as connection:
            connection.sendall(bytes(64))
            heard.append(until_closed(connection))

    with socket.create_server(("127.0.0.1", 0)) as port:
        (thread := threading.Thread(target=pretend)).start()
        with pytest.raises(PipelineError, match="does not know"):
            NETWORK.connect(f"tcp://127.0.0.1:{port.getsockname()[1]}/a", SIZE)
        thread.join()
    assert len(heard[0]) == 64 and NETWORK.secret not in heard[0]
    assert repr(NETWORK.secret) not in repr(NETWORK)


def frame(payload, packed):
    return struct.pack("<QQ", len(payload), len(packed)) + payload + packed


def shaped(rows, width):
    return struct.pack("<BII", 1, rows, width)


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (struct.pack("<QQ", 1 << 63, 5), "do not fit a slot"),
        (frame(b"", b""), "cut short"),
        (frame(b"", shaped(0, 0)[:-1]), "cut short"),
        (frame(bytes(8), shaped(1, 3)), "8 bytes of payload"),
        (frame(bytes(8), shaped(1 << 31, 1 << 31)), "8 bytes of payload"),
    ],
)
def test_a_malformed_message_ends_the_link(listener, sent, cause):
    with dial(listener) as peer:
        handshake.greet(peer, tcp._key(NETWORK.secret, listener.address))
        peer.sendall(sent)
        receiver = listener.accept()
        with pytest.raises(MalformedMessage, match=cause):
            receiver.receive()
        with pytest.raises(LinkClosed):
            receiver.receive()


def test_half_a_message_is_not_readable(listener):
    whole = frame(np.ones(2, np.float32).tobytes(), shaped(1, 2))
    with dial(listener) as peer:
        handshake.greet(peer, tcp._key(NETWORK.secret, listener.address))
        receiver = listener.accept()
        peer.sendall(whole + whole[:-1])
        assert receiver.receive()[1][0].tolist() == [[1, 1]]
        assert not wait_for([receiver], block=False)
        peer.sendall(whole[-1:])
        assert receiver.receive()[1][0].tolist() == [[1, 1]]


def test_more_than_the_socket_holds_is_sent_without_a_reader_and_survives_closing():
    size = LinkSize(slots=4, header_bytes=100, payload_bytes=8 << 20)
    listener = NETWORK.listen(size, None)
    sender = NETWORK.connect(listener.address, size)
    sent = [np.random.default_rng(rows).random((rows, 1024), np.float32) for rows in (2048, 1, 2047, 3)]
    for matrix in sent:
        sender.send(b"", [matrix])
    sender.close()
    receiver = listener.accept()
    np.testing.assert_equal([receiver.receive()[1][0] for _ in sent], sent)


def test_forced_tcp_changes_no_bit(moe, monkeypatch):
    request = {"prompt": PROMPT, "max_tokens": 6, "sampling": SamplingParams(temperature=0), "logprobs": 20}
    with start(moe, 1, micro_batch=8) as alone:
        expected = answer(alone, **request)
    monkeypatch.setenv(LINKS, "tcp")
    greetings = []
    monkeypatch.setattr(tcp, "greet", lambda *given: greetings.append(handshake.greet(*given)))
    with start(moe, 3, micro_batch=8) as split:
        assert answer(split, **request) == expected
    assert len(greetings) == 4


def test_an_unknown_kind_of_link_is_refused(monkeypatch):
    monkeypatch.setenv(LINKS, "udp")
    with pytest.raises(InputError, match="PIPE_LINKS must be auto or tcp"):
        Network()
