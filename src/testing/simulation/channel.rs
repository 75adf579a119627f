//! A transport that copies in steps, so that anything can happen in the middle.
//!
//! Each piece is exposed, and then read whatever has become of its owner, or served, and then moves
//! only while its owner runs. Like a real worker, a pull notices an abort only after its step.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Mutex};

use super::random::{one_in, pick};
use crate::error::{Result, error};
use crate::id::ReadId;
use crate::layout::{Batch, SgList};
use crate::link::Link;
use crate::memory::View;
use crate::memory::copy::{self, Stores};
use crate::os::thread::lock;
use crate::transport::{Completion, OwnerEnd, Process, ReaderEnd, Target};
use crate::wire::message::Exposure;

/// Where the reader's ends of one process leave their pulls for the world.
pub(super) type Pulls = Arc<Mutex<Vec<Pull>>>;

static OWN_PROCESS: LazyLock<Process> = LazyLock::new(|| {
    static WORD: u64 = 1;
    let process = Process::probe(Some(std::process::id() as _), (&raw const WORD).addr() as u64, WORD);
    assert!(process.is_readable(), "the simulation needs process_vm_readv");
    process
});

#[derive(Default)]
struct Channel {
    /// `None` for a piece that has been recalled.
    served: BTreeMap<ReadId, Vec<Option<SgList>>>,
    owner_gone: bool,
    reader_gone: bool,
    progress: u64,
}

struct Owner(Arc<Mutex<Channel>>);

struct Reader {
    channel: Arc<Mutex<Channel>>,
    owner: usize,
    pulls: Pulls,
}

/// `owner` is that end's process.
pub(super) fn open(owner: usize, pulls: &Pulls) -> (Box<dyn OwnerEnd>, Box<dyn ReaderEnd>) {
    let channel = Arc::default();
    (Box::new(Owner(Arc::clone(&channel))), Box::new(Reader { channel, owner, pulls: Arc::clone(pulls) }))
}

impl OwnerEnd for Owner {
    fn expose(&mut self, _: &View, piece: &SgList, _: bool, _: &mut Link) -> Option<Exposure> {
        one_in(2).then(|| Exposure::Unmapped(piece.clone()))
    }

    unsafe fn serve(&mut self, read: ReadId, pieces: Batch, views: &[View]) -> Result<()> {
        let pieces = (0..views.len()).map(|index| Some(pieces.sg_list(index).clone())).collect();
        lock(&self.0).served.insert(read, pieces);
        Ok(())
    }

    fn recall(&mut self, read: ReadId, piece: usize) {
        lock(&self.0).served.entry(read).and_modify(|pieces| pieces[piece] = None);
    }

    fn release(&mut self, read: ReadId) {
        lock(&self.0).served.remove(&read);
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        lock(&self.0).owner_gone = true;
    }
}

impl ReaderEnd for Reader {
    unsafe fn pull(&mut self, read: ReadId, targets: Vec<Target>, completion: Arc<Completion>) {
        let (channel, owner, steps) = (Arc::clone(&self.channel), self.owner, pick(&[1, 2, 4]));
        lock(&self.pulls).push(Pull { owner, channel, read, targets, steps, next: 0, at: 0, completion });
    }

    fn abort(&mut self, _: ReadId) {}

    fn progress(&self) -> u64 {
        lock(&self.channel).progress
    }

    fn reaches_unmapped(&self) -> bool {
        false
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        lock(&self.channel).reader_gone = true;
    }
}

pub(super) struct Pull {
    pub owner: usize,
    channel: Arc<Mutex<Channel>>,
    read: ReadId,
    targets: Vec<Target>,
    /// For each target.
    steps: u64,
    next: usize,
    at: u64,
    // It drops last.
    completion: Arc<Completion>,
}

impl Pull {
    fn is_aborted(&self) -> bool {
        self.completion.is_aborted() || lock(&self.channel).reader_gone
    }

    /// Whether a step would do anything.
    pub fn is_ready(&self, is_cut: bool, owner_is_paused: bool) -> bool {
        self.is_aborted() || !(is_cut || (owner_is_paused && self.targets[self.next].locator.is_none()))
    }

    /// True if there is more to do.
    pub fn step(&mut self) -> bool {
        let (target, mut channel) = (&self.targets[self.next], lock(&self.channel));
        let len = target.sg_list.len();
        let position = self.targets[..self.next].iter().filter(|one| one.locator.is_none()).count();
        let source = match target.locator.as_deref() {
            Some(Exposure::Unmapped(sg_list)) => Some(sg_list),
            _ if channel.owner_gone => None,
            _ => channel.served.get(&self.read).and_then(|pieces| pieces[position].as_ref()),
        };
        let range = self.at..len.min(self.at + len.div_ceil(self.steps));
        // In place of filler, a recalled piece keeps whatever its target held.
        match source {
            // Its owner may have unmapped it, which the kernel survives. The check then fails.
            Some(source) if target.locator.is_some() => {
                // SAFETY: the target holds its view.
                _ = unsafe { OWN_PROCESS.read(source, &target.sg_list, range.clone(), Stores::Cached) }
            }
            // SAFETY: the target holds its view, and the owner a piece that it has not recalled.
            Some(source) => unsafe {
                copy::run(source.steps(range.clone(), &target.sg_list, range.start), Stores::Cached)
            },
            None => {}
        }
        if channel.reader_gone || (channel.owner_gone && target.locator.is_none()) {
            self.completion.abort(&error!(PeerLost, "the channel was closed"));
        }
        self.completion.touch(target.index, range.end);
        self.completion.settle(range.end - range.start);
        channel.progress += 1;
        (self.next, self.at) = if range.end == len { (self.next + 1, 0) } else { (self.next, range.end) };
        self.next < self.targets.len() && !self.completion.is_aborted()
    }
}
