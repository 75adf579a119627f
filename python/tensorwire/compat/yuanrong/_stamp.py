"""How a device value is offered, so that a reader gets exactly the value that it looked up.

Each write draws a random stamp, and offers its bytes as the first shard of a tensor that is longer
by that much. A read names the same length, so the library answers `Mismatch` if the key has been
written again since. A version cannot do this job: two versions of a key may stand side by side,
whereas a second write of a device key must fail. Nor can the shard's origin: successive sends of
one name must overlap, or the library takes them for parts of one hand-off.

`meta` is the stamp, the digest of the blob sizes, and the sizes themselves, compressed. Sizes that
do not fit are offered under a key named after their digest, by everyone who holds such a value.
"""

import contextlib
import secrets
import struct
import weakref
import zlib
from array import array

import tensorwire as tw
from tensorwire.compat.yuanrong._value import DIGEST_BYTES, ONE_BLOB, Value

_HEADER = struct.Struct(f"<Q{DIGEST_BYTES}s")
_META_BYTES_MAX = 1024
_TABLE_PREFIX = "yuanrong/sizes/"


def new_stamp() -> int:
    return secrets.randbits(62)


def header(stat: tw.Stat) -> tuple[int, bytes] | None:
    """The stamp and digest, or None if no client of this package has described the key."""
    return _HEADER.unpack_from(stat.meta) if len(stat.meta) >= _HEADER.size else None


def shard(value: Value, owner: object, start: int, of: int) -> tw.View:
    """The bytes from `start` of a value whose size and stamp add up to `of`."""
    return tw.shard(value.view(owner), (start,), (of,))


def matching_nothing() -> tw.View:
    """A fetch into it ends with `Mismatch` as soon as the key appears, and takes no `send`."""
    return tw.shard(tw.raw(bytearray(1)), (0,), (2**63 - 1,))


class Sizes:
    """The blob sizes of some values. While it lives, any peer can look them up."""

    def __init__(self, peer: tw.Peer, digest: bytes, sizes: list[int]) -> None:
        self._digest = digest
        self._inline = b"" if digest == ONE_BLOB else zlib.compress(array("Q", sizes))
        if _HEADER.size + len(self._inline) > _META_BYTES_MAX:
            name, version = _TABLE_PREFIX + digest.hex(), new_stamp()
            weakref.finalize(self, _withdraw, weakref.ref(peer), name, version)
            peer.publish({name: self._inline}, version=version)
            self._inline = b""

    def meta(self, stamp: int) -> bytes:
        return _HEADER.pack(stamp, self._digest) + self._inline


def _withdraw(peer_ref: "weakref.ref[tw.Peer]", name: str, version: int) -> None:
    if peer := peer_ref():
        with contextlib.suppress(tw.Closed):
            peer.withdraw_async([name], version=version)


def source_sizes(peer: tw.Peer, stat: tw.Stat, target: Value) -> list[int]:
    """The blob sizes of a key that has a header."""
    stamp, digest = _HEADER.unpack_from(stat.meta)
    if digest == ONE_BLOB:
        return [stat.nbytes - stamp]
    if digest == target.digest():
        return target.sizes
    packed = stat.meta[_HEADER.size :]
    if not packed:
        name = _TABLE_PREFIX + digest.hex()
        packed = peer.get([name], wait=0)[name].tobytes()
    return array("Q", zlib.decompress(packed)).tolist()
