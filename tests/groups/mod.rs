//! Groups: joining, messages, collectives, and what becomes of them when a rank fails.

mod collectives;
mod faults;
mod joining;
mod messages;

use tensorwire::{Group, ReduceOp};

use crate::harness::*;

/// Message sizes: eager, rendezvous read by the receiver itself, and rendezvous read by its peer.
const SIZES: [usize; 3] = [SMALL, LARGE, 9 * MIB];

/// A rank with a peer of its own.
struct Rank {
    group: Group,
    peer: Peer,
}

impl Rank {
    #[track_caller]
    fn join(peer: Peer, rank: u32, size: u32) -> Self {
        Self { group: peer.group("test", rank, size, PATIENCE).unwrap(), peer }
    }
}

impl std::ops::Deref for Rank {
    type Target = Group;

    fn deref(&self) -> &Group {
        &self.group
    }
}

/// All ranks of a group, in this process.
#[track_caller]
fn ranks<const N: usize>(site: &Site) -> [Rank; N] {
    ranks_named(site, "test")
}

#[track_caller]
fn ranks_named<const N: usize>(site: &Site, name: &str) -> [Rank; N] {
    let mut rank = 0..;
    let joining = site
        .peers::<N>()
        .map(|peer| (peer.group_async(name, rank.next().unwrap(), N as u32, PATIENCE).unwrap(), peer));
    joining.map(|((group, joined), peer)| {
        ended(&joined).unwrap();
        Rank { group, peer }
    })
}

/// Runs `body` for each rank, on a thread of its own.
fn together(ranks: &[Rank], body: impl Fn(&Rank) + Sync) {
    std::thread::scope(|scope| ranks.iter().for_each(|rank| drop(scope.spawn(|| body(rank)))));
}

fn floats(site: &Site, values: impl IntoIterator<Item = f32>) -> View {
    let bytes: Vec<_> = values.into_iter().flat_map(f32::to_le_bytes).collect();
    let buffer = site.buffer(bytes.len());
    buffer.write(0, &bytes);
    buffer.shaped(DType::F32, &[bytes.len() as u64 / 4])
}

fn values(view: &View) -> Vec<f32> {
    view.to_vec().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
}
