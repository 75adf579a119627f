"""Turns the ids by which a ticket names its senders into contacts.

A contact comes only from the directory, which only peers of the cluster can write to. So whatever a
client puts into a ticket, it cannot choose an address. A contact is remembered, and later hand-offs
from that sender need no leader.
"""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import tensorwire as tw

CONTACTS_MAX, LOOKUPS_MAX = 4096, 1024
KEY_PREFIX = ".tensorwire/vllm/"

# These say nothing against a contact, and a client can cause them at will.
_HARMLESS_ERRORS = tw.NotFound, tw.Mismatch, tw.Withdrawn, tw.Cancelled


def publish_contact(peer: tw.Peer) -> None:
    """Lets decoders find this peer by its id, for as long as it lives."""
    peer.publish({KEY_PREFIX + peer.id: b"\0"}, meta=peer.contact.encode())


@dataclass(frozen=True)
class Found:
    """Contacts by id and, if any is missing, why."""

    contacts: dict[str, str]
    error: tw.Error | None = None


class Contacts:
    """An LRU cache in front of the directory. It is thread-safe, and only `close` blocks."""

    def __init__(self, peer: tw.Peer) -> None:
        self._peer = peer
        self._lock = threading.Lock()
        self._known: OrderedDict[str, str] = OrderedDict()
        self._free_lookups = threading.Semaphore(LOOKUPS_MAX)
        # An idle engine takes no steps, and a skip that waits for a lookup must still go out.
        self._waiter = ThreadPoolExecutor(1, "tensorwire-vllm")

    def find(self, senders: Sequence[str]) -> Future[Found]:
        """The future is done at once if all are known, and otherwise on a thread of this cache."""
        with self._lock:
            known = {sender: self._known[sender] for sender in senders if sender in self._known}
            for sender in known:
                self._known.move_to_end(sender)
        missing = [sender for sender in senders if sender not in known]
        if not missing:
            return _done(Found(known))
        if not self._free_lookups.acquire(blocking=False):
            full = tw.LimitExceeded(f"{LOOKUPS_MAX} tickets already wait for the directory")
            return _done(Found(known, full))
        try:
            op = self._peer.stat_async([KEY_PREFIX + sender for sender in missing])
        except tw.Error as error:
            self._free_lookups.release()
            return _done(Found(known, error))
        return self._waiter.submit(self._finish_lookup, op, known, missing)

    def note_failure(self, sender: str, error: tw.Error) -> None:
        """Forgets a sender that may be gone, since something else may come to have its address."""
        if not isinstance(error, _HARMLESS_ERRORS):
            with self._lock:
                self._known.pop(sender, None)

    def close(self) -> None:
        """Call it once the peer is closed, which ends the lookups."""
        self._waiter.shutdown()

    def _finish_lookup(
        self, op: tw.Op[list[tw.Stat | None]], known: dict[str, str], missing: list[str]
    ) -> Found:
        try:
            stats = op.result()
        except tw.Error as error:
            return Found(known, error)
        finally:
            self._free_lookups.release()
        learnt = {
            sender: stat.meta.decode(errors="replace")
            for sender, stat in zip(missing, stats, strict=True)
            if stat is not None
        }
        with self._lock:
            self._known.update(learnt)
            while len(self._known) > CONTACTS_MAX:
                self._known.popitem(last=False)
        if unknown := [sender for sender in missing if sender not in learnt]:
            reason = f"its sender {unknown[0]} is not a running prefill worker of this cluster"
            return Found(known | learnt, tw.NotFound(reason))
        return Found(known | learnt)


def _done(found: Found) -> Future[Found]:
    future: Future[Found] = Future()
    future.set_result(found)
    return future
