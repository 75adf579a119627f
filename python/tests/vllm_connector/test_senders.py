"""How a decoder finds a ticket's senders: without the leader once it knows them, and never at an
address that a client has chosen."""

import contextlib
import json
import os
import select
import signal
import socket
import time

import pytest
from engines import CACHE, OURS, THEIRS, HandOff, hand_over, ranks_of

import tensorwire as tw
from samples import both_transports
from tensorwire._vllm import contacts
from tensorwire._vllm.scheduler import Plan
from tensorwire._vllm.worker import Ended

UNKNOWN = "0123456789abcdef"


@pytest.fixture
def rank(node):
    with ranks_of(node.address) as make:
        yield make


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


def address_of(listener):
    return "{}:{}".format(*listener.getsockname())


def contact_at(listener, rank):
    """The contact of a rank on `tcp`, with the listener's address in place of its own."""
    return f"{rank.worker.peer.contact.rpartition('/')[0]}/{address_of(listener)}"


def is_dialled(listener, within=0):
    return bool(select.select([listener], [], [], within)[0])


@both_transports
def test_known_senders_serve_loads_and_skips_while_the_leader_is_away(
    node, rank, transport, caplog
):
    senders = [rank(filled=True, rank=n, size=4, transports=[transport]) for n in range(4)]
    loader = rank(filled=False, transports=[transport])
    hand_over(senders, loader)
    node.close()
    for _ in range(8):
        hand_over(senders, loader)
    skipped = HandOff([sender.id for sender in senders], local_blocks=4)
    loader.worker.start_loads(skipped.loading)
    for sender in senders:
        sender.worker.start_sends(skipped.sending)
        assert sender.next_ended() == skipped.sent
    assert not [record for record in caplog.records if record.name == "tensorwire.vllm"]


def test_a_new_sender_is_found_only_once_the_leader_is_back(node, rank, caplog):
    sender, loader = rank(filled=True), rank(filled=False)
    node.close()
    hand_off = HandOff([sender.id])
    assert loader.load(hand_off) == hand_off.failed
    assert "Unavailable" in caplog.text
    with tw.Node(node.address):
        for peer in (sender.worker.peer, loader.worker.peer):
            while True:
                with contextlib.suppress(tw.Unavailable):
                    if peer.exists([contacts.KEY_PREFIX + sender.id])[0]:
                        break
                time.sleep(0.01)
        hand_over([sender], loader)


def test_the_directory_hears_of_each_sender_and_of_no_blocks(rank, reader):
    sender, loader = rank(filled=True), rank(filled=False)
    hand_off = HandOff([sender.id])
    sender.worker.start_sends(hand_off.sending)
    # Whatever the sender has told the leader comes before this.
    assert sender.worker.peer.list() == []
    assert [stat.key for stat in reader.list(".tensorwire/")] == [contacts.KEY_PREFIX + sender.id]
    assert loader.load(hand_off) == hand_off.loaded
    assert loader.holds(OURS, THEIRS)
    assert sender.next_ended() == hand_off.sent


def test_a_ticket_holds_no_address_and_does_not_depend_on_the_token(rank, monkeypatch):
    sender = rank(filled=True)
    monkeypatch.setattr("secrets.token_hex", lambda length: "5e" * length)
    ticket = HandOff([sender.id]).params["tensorwire"]
    monkeypatch.setenv("TENSORWIRE_TOKEN", "another token, of another cluster")
    assert HandOff([sender.id]).params["tensorwire"] == ticket
    del ticket["prompt"]
    assert ticket == {"secret": "5e" * 16, "cache": CACHE, "senders": [sender.id]}


def test_the_listener_would_see_a_dial(rank, listener):
    sender, loader = rank(filled=True, transports=["tcp"]), rank(filled=False, transports=["tcp"])
    op = loader.worker.peer.get_async(["key"], source=contact_at(listener, sender))
    assert is_dialled(listener, within=100)
    op.cancel()


MALFORMED, NOT_FOUND = "`senders` must be", "is not a running prefill worker"


@pytest.mark.parametrize("local_blocks", [0, 4], ids=["load", "skip"])
@pytest.mark.parametrize(
    ("senders", "reason"),
    [
        ('["ADDRESS"]', MALFORMED),
        ('["CONTACT"]', MALFORMED),
        ('["SENDER", "CONTACT"]', MALFORMED),
        ('"CONTACT"', MALFORMED),
        ('{"SENDER": "CONTACT"}', MALFORMED),
        ('[["SENDER", "ADDRESS"]]', MALFORMED),
        ("[7, null, true]", MALFORMED),
        ('["SENDER", "SENDER"]', MALFORMED),
        (json.dumps([f"{n:016x}" for n in range(20_000)]), MALFORMED),
        (json.dumps([f"{n:016x}" for n in range(256)]), NOT_FOUND),
        (f'["{UNKNOWN}"]', NOT_FOUND),
        ('["DECODER"]', NOT_FOUND),
    ],
    ids=lambda value: value[:24],
)
def test_a_ticket_with_altered_senders_dials_nothing(
    rank, listener, senders, reason, local_blocks, caplog
):
    sender, loader = rank(filled=True, transports=["tcp"]), rank(filled=False, transports=["tcp"])
    for name, value in {
        "ADDRESS": address_of(listener),
        "CONTACT": contact_at(listener, sender),
        "SENDER": sender.id,
        "DECODER": loader.id,
    }.items():
        senders = senders.replace(name, value)
    altered = HandOff([sender.id], local_blocks, senders=json.loads(senders))
    loader.worker.start_loads(altered.loading)
    if not local_blocks:
        assert loader.next_ended() == altered.failed
        assert reason in caplog.text
    assert loader.holds([], [])
    assert loader.worker.peer.stats().links == 0
    # Lookups end in order, so this also waits for what the altered ticket has started.
    hand_over([sender], loader)
    assert loader.worker.peer.stats().links == 1
    assert not is_dialled(listener)


def test_fields_that_a_client_adds_to_a_ticket_are_ignored(rank, listener):
    sender, loader = rank(filled=True, transports=["tcp"]), rank(filled=False, transports=["tcp"])
    contact = contact_at(listener, sender)
    hand_off = HandOff([sender.id], source=contact, contacts={sender.id: contact})
    sender.worker.start_sends(hand_off.sending)
    assert loader.load(hand_off) == hand_off.loaded
    assert loader.holds(OURS, THEIRS)
    assert sender.next_ended() == hand_off.sent
    assert not is_dialled(listener)


def test_altered_tickets_read_nothing_and_make_no_sender_forgotten(node, rank):
    senders = [rank(filled=True, rank=n, size=2, ttl=100) for n in range(2)]
    loader, ids = rank(filled=False, wait=0.2), [sender.id for sender in senders]
    for others in (ids[::-1], ids[:1], [ids[0], UNKNOWN]):
        altered = HandOff(ids, senders=others)
        for sender in senders:
            sender.worker.start_sends(altered.sending)
        assert loader.load(altered) == altered.failed
        assert loader.holds([], [])
    node.close()
    hand_over(senders, loader)


@pytest.mark.parametrize("local_blocks", [0, 4], ids=["load", "skip"])
def test_a_sender_that_is_found_gone_is_not_dialled_again(rank, local_blocks, caplog):
    sender, loader = rank(filled=True, transports=["tcp"]), rank(filled=False, transports=["tcp"])
    hand_over([sender], loader)
    port = int(sender.worker.peer.contact.rpartition(":")[2])
    sender.worker.close()
    while loader.worker.peer.exists([contacts.KEY_PREFIX + sender.id])[0]:
        time.sleep(0.002)
    first, second = HandOff([sender.id], local_blocks), HandOff([sender.id])
    loader.worker.start_loads(first.loading)
    if not local_blocks:
        assert loader.next_ended() == first.failed
    while "until its ttl: PeerLost" not in caplog.text:
        loader.worker.start_loads(Plan())
        time.sleep(0.002)
    with socket.create_server(("127.0.0.1", port)) as successor:
        assert loader.load(second) == second.failed
        assert NOT_FOUND in caplog.text
        assert not is_dialled(successor)


def test_only_the_senders_that_were_used_last_are_remembered(node, rank, monkeypatch):
    monkeypatch.setattr(contacts, "CONTACTS_MAX", 2)
    senders, loader = [rank(filled=True) for _ in range(3)], rank(filled=False)
    for n in (0, 1, 0, 2):
        hand_over([senders[n]], loader)
    node.close()
    for n in (0, 2):
        hand_over([senders[n]], loader)
    forgotten = HandOff([senders[1].id])
    assert loader.load(forgotten) == forgotten.failed


@pytest.mark.slow
def test_a_frozen_leader_holds_up_no_step_and_only_so_many_lookups(script, monkeypatch, caplog):
    monkeypatch.setattr(contacts, "LOOKUPS_MAX", 2)
    leader = script("node = tw.Node(lease=100); print(node.address); input()")
    with ranks_of(leader.process.stdout.readline().strip()) as rank:
        known, new = rank(filled=True), rank(filled=True)
        loader = rank(filled=False, stall_timeout=100)
        hand_over([known], loader)
        leader.process.send_signal(signal.SIGSTOP)
        os.waitpid(leader.process.pid, os.WUNTRACED)

        aborted, waiting, excess = HandOff([new.id]), HandOff([UNKNOWN]), HandOff([UNKNOWN])
        new.worker.start_sends(aborted.sending)
        for hand_off in (aborted, waiting):
            loader.worker.start_loads(hand_off.loading)
        assert loader.worker.poll() == Ended()
        assert loader.load(excess) == excess.failed
        assert "2 tickets already wait" in caplog.text
        assert loader.worker.poll(aborted.loaded.loaded) == aborted.failed
        hand_over([known], loader)

        leader.process.send_signal(signal.SIGCONT)
        assert new.next_ended() == aborted.sent
        assert "no decoder took" not in caplog.text
        assert loader.next_ended() == waiting.failed
        hand_over([new], loader)
    leader.tell()
    leader.finish()
