"""The cipher's streams and the key exchange, without MPI."""

import numpy as np
import pytest

from tprank.errors import StartupError
from tprank.parallel import sealing
from tprank.parallel.sealing import GroupKey, Handshake, Stream, sealed_size

KEY = bytes(range(32))
MESSAGE = np.frombuffer(b"the same words, again and again", np.uint8)


def test_messages_of_any_length_open_across_records_and_changes_of_key(monkeypatch):
    monkeypatch.setattr(sealing, "RECORD_BYTES", 24)
    monkeypatch.setattr(sealing, "REKEY_BYTES", 100)
    sender, receiver = Stream(KEY), Stream(KEY)
    for length in range(100):
        message = np.arange(length, dtype=np.uint8)
        sealed = sender.seal(message)
        assert len(sealed) == sealed_size(length)
        assert receiver.open(sealed).tobytes() == message.tobytes()


def test_a_stream_changes_its_key_after_so_many_bytes(monkeypatch):
    def three_messages():
        stream = Stream(KEY)
        return [stream.seal(MESSAGE).tobytes() for _ in range(3)]

    under_one_key = three_messages()
    monkeypatch.setattr(sealing, "REKEY_BYTES", 2 * sealed_size(len(MESSAGE)))
    assert [a == b for a, b in zip(three_messages(), under_one_key, strict=True)] == [True, True, False]


def test_no_two_messages_of_a_job_are_sealed_alike():
    """Equal ciphertexts of one text would show that a key and a nonce had been used twice."""
    world, sibling = GroupKey(KEY), GroupKey(KEY)
    keys = [world, world.part(0), world.part(0), sibling.part(1), GroupKey(), GroupKey()]
    streams = [key.stream(audience, sender) for key in keys for audience in ("all", "first") for sender in (0, 1)]
    sealed = [stream.seal(MESSAGE).tobytes()[: len(MESSAGE)] for stream in streams for _ in range(2)]
    assert len({MESSAGE.tobytes(), *sealed}) == 1 + len(sealed)


@pytest.mark.parametrize("fault", ["altered", "cut", "repeated", "after a lost one"])
def test_a_message_that_was_meddled_with_does_not_open(fault):
    sender, receiver = Stream(KEY), Stream(KEY)
    first, second, third = (sender.seal(MESSAGE) for _ in range(3))
    receiver.open(first)
    altered = second.copy()
    altered[3] ^= 1
    with pytest.raises(ConnectionError, match="altered on its way"):
        receiver.open({"altered": altered, "cut": second[:8], "repeated": first, "after a lost one": third}[fault])


def test_only_the_peer_opens_a_secret_and_hosts_need_not_share_a_folder(tmp_path):
    (tmp_path / "a file").touch()
    giver, taker = Handshake("giver", tmp_path / "home" / "job"), Handshake("taker", tmp_path / "a file" / "job")
    sealed = giver.seal_for("taker", taker.public, b"secret")
    assert taker.open_from("giver", giver.public, sealed) == b"secret"
    with pytest.raises(ConnectionError):
        Handshake("taker").open_from("giver", giver.public, sealed)


def test_a_swapped_public_key_is_refused_in_both_directions_where_the_folder_is_shared(tmp_path):
    stranger = Handshake("stranger")
    with Handshake("giver", tmp_path / "job") as giver, Handshake("taker", tmp_path / "job") as taker:
        with pytest.raises(StartupError, match="public key that came from taker"):
            giver.seal_for("taker", stranger.public, b"secret")
        with pytest.raises(StartupError, match="public key that came from giver"):
            taker.open_from("giver", stranger.public, stranger.seal_for("taker", taker.public, b"a key that it knows"))
        assert taker.open_from("giver", giver.public, giver.seal_for("taker", taker.public, b"secret")) == b"secret"
    assert not list(tmp_path.iterdir())


def test_a_party_that_fails_cannot_be_impersonated(tmp_path):
    with pytest.raises(ConnectionError), Handshake("taker", tmp_path) as taker:
        taker.open_from("giver", Handshake("stranger").public, bytes(32))
    with pytest.raises(StartupError, match="public key that came from taker"):
        Handshake("giver", tmp_path).seal_for("taker", Handshake("stranger").public, b"secret")
