//! A private node, an owner process and a reader in this process, with timed and checked reads.

use std::{
    env,
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use rustix::rand::{GetRandomFlags, getrandom};
use tensorwire::{FetchOptions, Node, NodeOptions, Peer, PeerOptions, Transport};

use super::{
    owner,
    workload::{self, Blocks, Memory, Pool, Side, Workload},
};
use crate::failure::{Exit, Failure, Result};

const LOOPBACK: &str = "127.0.0.1";
/// One small read is too short to time reliably, so each repeat is this many.
const SMALL_READS: u32 = 200;

/// The fields drop in this order, so that nobody sees another vanish.
pub struct Pair {
    peer: Peer,
    _owner: OwnerProcess,
    _node: Node,
    transport: Transport,
    pool: Pool,
    pool_bytes: u64,
}

pub struct Measurement {
    pub len_bytes: u64,
    pub median: Duration,
    /// How the transport moved most of the bytes.
    pub path: &'static str,
}

impl Pair {
    pub fn start(transport: Transport, memory: Memory, pool_bytes: u64) -> Result<Pair> {
        let mut secret = [0; 16];
        getrandom(&mut secret, GetRandomFlags::empty())
            .map_err(|error| Failure::io("make a token", error))?;
        let token = format!("{:032x}", u128::from_le_bytes(secret));
        let listen = format!("{LOOPBACK}:0");
        let node = Node::start(&NodeOptions::default().listen(&listen).token(&token))?;
        let options = PeerOptions::default()
            .address(node.address())
            .token(&token)
            .transports([transport])
            .listen(&listen)
            .advertise(LOOPBACK);
        let peer = Peer::connect(&options)?;
        let pool = Pool::new(memory, pool_bytes)?;

        let failure = |error| Failure::io("start the second process", error);
        let child = Command::new(env::current_exe().map_err(failure)?)
            .args(["bench-owner", &workload::name(memory), &pool_bytes.to_string()])
            .env("TENSORWIRE_ADDRESS", node.address())
            .env("TENSORWIRE_TOKEN", token)
            .env("TENSORWIRE_TRANSPORTS", transport.name())
            .env("TENSORWIRE_LISTEN", listen)
            .env_remove("TENSORWIRE_ADVERTISE")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn();
        let mut owner = OwnerProcess(child.map_err(failure)?);
        let stdout = owner.0.stdout.take().expect("stdout is piped");
        let mut line = String::new();
        BufReader::new(stdout).read_line(&mut line).map_err(failure)?;
        if line.trim_end() != owner::READY {
            let status = owner.0.wait().map_err(failure)?;
            return Err(Exit::Other.because(format!("the second process ended early ({status})")));
        }
        Ok(Pair { peer, _owner: owner, _node: node, transport, pool, pool_bytes })
    }

    /// The clock covers building the view and the whole fetch, because in real use block ids are
    /// new on every request. One read warms up, and every read is checked.
    pub fn measure(&mut self, kind: Workload, repeats: u32) -> Result<Measurement> {
        let key = workload::name(kind);
        let offered = Blocks::new(kind, self.pool_bytes, Side::Owner);
        let blocks = Blocks::new(kind, self.pool_bytes, Side::Reader);
        let len_bytes = blocks.len_bytes();
        let reads = if kind == Workload::Small { repeats * SMALL_READS } else { repeats };
        let options = FetchOptions::default();

        let before = self.bytes_by_path()?;
        let mut times = Vec::new();
        for _ in 0..=reads {
            // SAFETY: the reader offers nothing, and its previous fetch has ended.
            let words = unsafe { self.pool.words() };
            words[..len_bytes as usize / 8].fill(0);
            let started = Instant::now();
            self.peer.fetch([(&key, self.pool.view(&blocks)?)], &options)?;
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
        let paths = self.bytes_by_path()?.into_iter().zip(before);
        let busiest = paths.max_by_key(|((_, after), (_, before))| after - before);
        let ((path, _), _) = busiest.expect("there are paths");
        Ok(Measurement { len_bytes, median: times[times.len() / 2], path })
    }

    fn bytes_by_path(&self) -> Result<[(&'static str, u64); 4]> {
        let stats = self.peer.stats()?.transports;
        let stats = stats.iter().find(|stats| stats.transport == self.transport);
        let stats = stats.expect("a peer counts each transport that it may use");
        let stream = if self.transport == Transport::Shm { "ring" } else { "sockets" };
        Ok([
            ("inline", stats.inline_bytes),
            ("mapping", stats.mapped_bytes),
            ("readv", stats.readv_bytes),
            (stream, stats.streamed_bytes),
        ])
    }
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

struct OwnerProcess(Child);

impl Drop for OwnerProcess {
    fn drop(&mut self) {
        // It holds nothing that needs an orderly end, and a frozen one must not hold this one up.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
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
