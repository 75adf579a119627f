//! The reading side of a measurement, with timed and checked reads.

use std::time::{Duration, Instant};

use tensorwire::{FetchOptions, NicStats, Peer, Stats, Transport};

use super::workload::{self, Blocks, Memory, Pool, Side, Workload};
use crate::failure::{Exit, Result};

/// One small read is too short to time reliably, so each repeat is this many.
const SMALL_READS: u32 = 200;

pub struct Reader {
    peer: Peer,
    transport: Transport,
    memory: Memory,
    pool: Pool,
    pool_bytes: u64,
}

pub struct Measurement {
    pub len_bytes: u64,
    pub median: Duration,
    /// How the transport moved most of the bytes.
    pub path: &'static str,
    /// On `rdma`, the work requests and the doorbells of one read.
    pub postings: Option<[u64; 2]>,
}

impl Reader {
    /// Its pool has the size of the owner's.
    pub fn new(peer: Peer, transport: Transport, memory: Memory) -> Result<Reader> {
        let key = workload::key(memory, Workload::Bulk);
        let offered = peer.stat([&key], None)?.remove(0);
        let offered = offered.ok_or_else(|| {
            Exit::Other
                .because(format!("nobody offers {key}; start `tensorwire bench --listen` with that memory"))
        })?;
        let pool_bytes = workload::check_pool_bytes(offered.shape.iter().product())
            .map_err(|reason| Exit::Other.because(format!("{key} has the wrong size: {reason}")))?;
        Ok(Reader { peer, transport, memory, pool: Pool::new(memory, pool_bytes)?, pool_bytes })
    }

    /// The clock covers choosing the blocks and the whole fetch, because in real use block ids are
    /// new on every request. One read warms up, and every read is checked.
    pub fn measure(&mut self, kind: Workload, repeats: u32) -> Result<Measurement> {
        let key = workload::key(self.memory, kind);
        let offered = Blocks::new(kind, self.pool_bytes, Side::Owner);
        let blocks = Blocks::new(kind, self.pool_bytes, Side::Reader);
        let len_bytes = blocks.len_bytes();
        let reads = if kind == Workload::Small { repeats * SMALL_READS } else { repeats };
        let options = FetchOptions::default();

        let (rows, before) = (self.pool.rows(&blocks)?, self.peer.stats()?);
        let mut times = Vec::new();
        for _ in 0..=reads {
            // SAFETY: the reader offers nothing, and its previous fetch has ended.
            let words = unsafe { self.pool.words() };
            words[..len_bytes as usize / 8].fill(0);
            let started = Instant::now();
            self.peer.fetch([(&key, blocks.of(&rows)?)], &options)?;
            times.push(started.elapsed());
            // SAFETY: the reader offers nothing, and the fetch has ended.
            if let Some(block) = wrong_block(unsafe { self.pool.words() }, &offered, &blocks) {
                return Err(Exit::Other.because(format!(
                    "{key} over {} delivered wrong bytes in block {block}",
                    self.transport
                )));
            }
        }
        let times = &mut times[1..];
        times.sort();
        let after = self.peer.stats()?;
        let per_read = |counter| {
            (over_nics(&after, counter) - over_nics(&before, counter)).div_ceil(u64::from(reads) + 1)
        };
        let postings = (self.transport == Transport::Rdma)
            .then(|| [per_read(|nic| nic.requests), per_read(|nic| nic.doorbells)]);
        let paths = self.bytes_by_path(&after).into_iter().zip(self.bytes_by_path(&before));
        let busiest = paths.max_by_key(|((_, after), (_, before))| after.saturating_sub(*before));
        let ((path, _), _) = busiest.expect("there are paths");
        Ok(Measurement { len_bytes, median: times[times.len() / 2], path, postings })
    }

    fn bytes_by_path(&self, all: &Stats) -> [(&'static str, u64); 5] {
        let stats = all.transports.iter().find(|stats| stats.transport == self.transport);
        let stats = stats.expect("a peer counts each transport that it may use");
        let stream = match self.transport {
            Transport::Shm => "ring",
            Transport::Rdma => "read",
            _ => "sockets",
        };
        let packed_bytes = over_nics(all, |nic| nic.packed_bytes);
        [
            ("inline", stats.inline_bytes),
            ("mapping", stats.mapped_bytes),
            ("readv", stats.readv_bytes),
            (stream, stats.streamed_bytes.saturating_sub(packed_bytes)),
            ("packed", packed_bytes),
        ]
    }
}

fn over_nics(stats: &Stats, counter: fn(&NicStats) -> u64) -> u64 {
    stats.nics.iter().map(counter).sum()
}

/// The id of a block of `words` that does not hold the owner's block at the same position.
fn wrong_block(words: &[u64], offered: &Blocks, filled: &Blocks) -> Option<i64> {
    let block_words = filled.block_bytes as usize / 8;
    let differs = |&(&source, &target): &(&i64, &i64)| {
        let block = &words[target as usize * block_words..][..block_words];
        let expected = (source as usize * block_words..).map(workload::pattern);
        !block.iter().copied().eq(expected.take(block_words))
    };
    offered.ids.iter().zip(&filled.ids).find(differs).map(|(_, &target)| target)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_with_one_wrong_bit_is_found() {
        let offered = Blocks { block_bytes: 16, ids: vec![0, 1] };
        let filled = Blocks { block_bytes: 16, ids: vec![1, 0] };
        let mut words = [2, 3, 0, 1].map(workload::pattern);
        assert_eq!(wrong_block(&words, &offered, &filled), None);
        words[3] ^= 1;
        assert_eq!(wrong_block(&words, &offered, &filled), Some(1));
    }
}
