//! The owner's end. It describes each read, packs what cannot be read in place, and connects queue pairs.
//!
//! It stands ready to pack, or to send over `tcp`, every piece that it has described, so the reader
//! alone decides how each byte travels.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::address::{Address, RAILS_MAX};
use super::buffer::{Buffer, LazyBuffer, SLOT_BYTES, SLOTS};
use super::control::{Description, ToOwner, ToReader};
use super::queue_pair::{QueuePair, QueuePairInfo, Side};
use super::registrar::{KeyLookup, MemoryKeys, Registrar};
use super::task::{Context, End, Task};
use super::{Rdma, Words};
use crate::error::{Result, ensure};
use crate::id::ReadId;
use crate::layout::{Batch, SgList};
use crate::link::Link;
use crate::memory::View;
use crate::memory::copy::{self, Stores};
use crate::transport::lanes::{Sender, ServedReads};
use crate::transport::{DeviceDirect, OwnerEnd};

enum Command {
    Serve(ReadId, Vec<SgList>, KeyLookup),
    /// `None` while the registration goes on.
    Registered(ReadId, Option<MemoryKeys>),
    Release(ReadId),
    Connected(u32, Result<Box<QueuePair>>, Buffer),
}

pub(super) struct Owner {
    /// The sender has no lanes unless both peers allow `tcp`.
    sender: Sender,
    task: Task<Command>,
    registrar: Arc<Registrar>,
    words: Arc<Words>,
}

impl Owner {
    pub fn new(Rdma { registrar, words, workers, .. }: &Rdma, control: Link, sender: Sender) -> Result<Self> {
        let end = OwnerTask {
            context: Context::new(control, true, workers)?,
            rails: FxHashMap::default(),
            reads: FxHashMap::default(),
            served: sender.reads.clone(),
            probe: LazyBuffer::probe(Side::Owner),
            slots: LazyBuffer::slots(Side::Owner),
            registrar: Arc::clone(registrar),
        };
        let task = Task::start(end, workers)?;
        Ok(Self { sender, task, registrar: Arc::clone(registrar), words: Arc::clone(words) })
    }
}

impl OwnerEnd for Owner {
    unsafe fn serve(&mut self, read: ReadId, pieces: Batch, views: &[View]) -> Result<()> {
        let sg_lists: Vec<_> = (0..views.len()).map(|piece| pieces.sg_list(piece).clone()).collect();
        let lookup = KeyLookup::new(sg_lists.iter().zip(views), Side::Owner);
        // SAFETY: the same contract. What the NIC reads after that has ended are pinned pages, and fails the check.
        unsafe { self.sender.serve(read, pieces, views) }?;
        self.task.post(Command::Serve(read, sg_lists, lookup))
    }

    fn recall(&mut self, read: ReadId, piece: usize) {
        self.sender.recall(read, piece);
    }

    fn release(&mut self, read: ReadId) {
        self.sender.release(read);
        let _ = self.task.post(Command::Release(read));
    }

    fn words(&self) -> Option<&Words> {
        Some(&self.words)
    }

    fn device_direct(&self) -> Option<&dyn DeviceDirect> {
        Some(&*self.registrar)
    }
}

struct Served {
    /// The pieces, until they have been described.
    sg_lists: Vec<SgList>,
    /// Registering goes on while this lives.
    _wanted: Arc<()>,
}

struct OwnerTask {
    context: Context<Command>,
    rails: FxHashMap<u32, QueuePair>,
    reads: FxHashMap<ReadId, Served>,
    served: ServedReads,
    probe: LazyBuffer,
    slots: LazyBuffer,
    registrar: Arc<Registrar>,
}

impl OwnerTask {
    fn describe(&mut self, read: ReadId, keys: MemoryKeys) {
        let Some(served) = self.reads.get_mut(&read) else { return };
        let in_place = |(piece, sg_list)| {
            if matches!(keys.of(piece), Ok(Some(_))) { sg_list } else { SgList::default() }
        };
        let sg_lists = std::mem::take(&mut served.sg_lists).into_iter().enumerate().map(in_place).collect();
        self.context.tell(&ToReader::Described { read, description: Description { sg_lists, keys } });
    }

    fn connect(&mut self, rail: u32, nic: usize, address: Address, theirs: QueuePairInfo) -> Result<()> {
        ensure!(nic < self.registrar.nics.len(), Io, "the owner has no such NIC");
        let remote = self.probe.get(&self.registrar)?.clone();
        let (nics, old) = (Arc::clone(&self.registrar.nics), self.rails.remove(&rail));
        self.context.offload(move || {
            drop(old);
            let queue = QueuePair::new(&nics[nic], address, Side::Owner).and_then(|mut queue| {
                // It sends no requests, so its own timeout is never used.
                queue.connect(&nics[nic], &theirs, Duration::MAX).map(|()| Box::new(queue))
            });
            Command::Connected(rail, queue, remote)
        })
    }

    fn pack(&mut self, slot: u8, read: ReadId, range: Range<u64>) -> Result<Buffer> {
        let slots = self.slots.get(&self.registrar)?;
        let address = slots.slot(slot);
        self.served.with_source(read, range.end, range, |batch, range| {
            // SAFETY: the caller has checked that the range fits this slot, and the batch is readable.
            unsafe { copy::gather(batch, range, address, Stores::Packing) };
            Ok(Buffer { address, table: slots.table.clone() })
        })
    }
}

impl End for OwnerTask {
    type Command = Command;
    type Message = ToOwner;

    fn context(&mut self) -> &mut Context<Command> {
        &mut self.context
    }

    fn handle_command(&mut self, command: Command) {
        match command {
            Command::Serve(read, sg_lists, lookup) => {
                let (inbox, wanted) = (Arc::clone(&self.context.inbox), Arc::new(()));
                let still_wanted = Arc::downgrade(&wanted);
                self.reads.insert(read, Served { sg_lists, _wanted: wanted });
                let report = move |keys| {
                    inbox.post(Command::Registered(read, keys)).is_none() && still_wanted.strong_count() > 0
                };
                if let Some(keys) = self.registrar.resolve(lookup, report) {
                    self.describe(read, keys);
                }
            }
            Command::Registered(read, Some(keys)) => self.describe(read, keys),
            Command::Registered(_, None) => self.context.tell(&ToReader::Registering),
            Command::Connected(rail, queue, remote) => {
                let answer =
                    queue.map(|queue| (self.rails.entry(rail).insert_entry(*queue).get().endpoint, remote));
                self.context.tell(&ToReader::Connected { rail, answer });
            }
            Command::Release(read) => {
                if self.reads.remove(&read).is_some() {
                    self.context.tell(&ToReader::Released { read });
                }
            }
        }
    }

    fn handle_message(&mut self, message: ToOwner) -> Result<()> {
        let answer = match message {
            ToOwner::Connect { rail, owner_nic, owner_address, endpoint } => {
                ensure!((rail as usize) < RAILS_MAX, Io, "the reader asked for too many rails");
                let Err(reason) = self.connect(rail, owner_nic as usize, owner_address, endpoint) else {
                    return Ok(());
                };
                ToReader::Connected { rail, answer: Err(reason) }
            }
            ToOwner::Awaiting { read } if self.reads.contains_key(&read) => return Ok(()),
            ToOwner::Awaiting { read } => ToReader::Released { read },
            ToOwner::Pack { slot, read, range } => {
                let fits = range.end.checked_sub(range.start).is_some_and(|len| len <= SLOT_BYTES);
                ensure!(fits && usize::from(slot) < SLOTS, Io, "the reader asked for more than a slot holds");
                ToReader::Packed { slot, remote: self.pack(slot, read, range) }
            }
        };
        self.context.tell(&answer);
        Ok(())
    }
}
