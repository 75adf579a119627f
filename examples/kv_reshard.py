"""KV blocks move between all pairs of tensor-parallel sizes 1, 2, 4 and 8. Needs only NumPy.

Prefill ranks keep their pages as HND (heads, tokens, head size), decode ranks as NHD. Each request
comes three times: whole; as a suffix, after a hit in the decoder's prefix cache; and with every
other decode rank skipping it. With fewer heads than ranks, several ranks hold the same head.
"""

import itertools
from dataclasses import dataclass
from functools import partial
from multiprocessing.synchronize import Barrier

import numpy as np

import launch
import tensorwire as tw

SIZES = (1, 2, 4, 8)
LAYERS, POOL_BLOCKS, BLOCKS, TOKENS, HEAD_SIZE = 3, 24, 6, 16, 32
UNTOUCHED = -1
WAIT = 120.0


@dataclass(frozen=True)
class Request:
    number: int
    heads: int
    senders: int
    readers: int
    cached_blocks: int
    some_skip: bool

    @property
    def key(self) -> str:
        return f"request/{self.number}"

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the request's whole cache. Both sides agree on this, and on nothing else."""
        return LAYERS, BLOCKS, self.heads, TOKENS, HEAD_SIZE

    def reference(self) -> np.ndarray:
        return np.random.default_rng(self.number).integers(0, 2**31, self.shape, np.int32)

    def heads_of(self, rank: int, size: int) -> slice:
        first = rank * self.heads // size
        return slice(first, first + max(1, self.heads // size))

    def block_ids(self, *owner: int) -> np.ndarray:
        return np.random.default_rng([self.number, *owner]).permutation(POOL_BLOCKS)[:BLOCKS]


CASES = itertools.product((8, 2), SIZES, SIZES, [(0, False), (4, False), (0, True)])
REQUESTS = [Request(number, *sizes, *kind) for number, (*sizes, kind) in enumerate(CASES)]


def prefill(address: str, rank: int, finished: Barrier) -> None:
    with tw.connect(address) as peer:
        sends = []
        for request in (request for request in REQUESTS if rank < request.senders):
            heads, ids = request.heads_of(rank, request.senders), request.block_ids(0, rank)
            mine = request.reference()[:, :, heads]
            pool = np.zeros((LAYERS, POOL_BLOCKS, *mine.shape[2:]), np.int32)
            pool[:, ids] = mine
            view = tw.shard(tw.blocks(list(pool), ids), (0, 0, heads.start, 0, 0), request.shape)
            replica = request.senders > request.heads
            sends.append(peer.send({request.key: view}, replica=replica, ttl=WAIT))
        for op in sends:
            op.result()
        finished.wait()


def decode(address: str, rank: int, finished: Barrier) -> None:
    with tw.connect(address) as peer:
        for request in (request for request in REQUESTS if rank < request.readers):
            if request.some_skip and rank % 2 == 0:
                peer.skip([request.key], readers=request.readers, wait=WAIT)
                continue
            heads, first = request.heads_of(rank, request.readers), request.cached_blocks
            ids = request.block_ids(1, rank)[first:]
            shape = LAYERS, POOL_BLOCKS, TOKENS, heads.stop - heads.start, HEAD_SIZE
            # NHD in memory. The transpose only changes the strides, to match the agreed shape.
            pool = np.full(shape, UNTOUCHED, np.int32).transpose(0, 1, 3, 2, 4)
            view = tw.shard(
                tw.blocks(list(pool), ids), (0, first, heads.start, 0, 0), request.shape
            )
            receipt = peer.fetch({request.key: view}, readers=request.readers, wait=WAIT)

            expected = np.full_like(pool, UNTOUCHED)
            expected[:, ids] = request.reference()[:, first:, heads]
            if not np.array_equal(pool, expected) or receipt.bytes != view.nbytes:
                raise SystemExit(f"{request} differs from the reference")
        # A server would stay anyway: its skips may be for sends that are still to come.
        finished.wait()


def main() -> None:
    with tw.Node() as node:
        jobs, finished = {}, launch.context.Barrier(2 * max(SIZES))
        for rank in range(max(SIZES)):
            jobs[f"prefill rank {rank}"] = partial(prefill, node.address, rank, finished)
            jobs[f"decode rank {rank}"] = partial(decode, node.address, rank, finished)
        launch.run(jobs)
    print(f"{len(REQUESTS)} requests equal the reference, and every send has ended")


if __name__ == "__main__":
    main()
