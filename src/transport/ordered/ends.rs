//! The two ends of a link's `nccl` or `hccl` channel. They only hand pieces to their devices' queues.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::station::{Command, Desk, Errand, Route, Station};
use super::task::{Load, Parcel, Share, Task, cut};
use crate::error::{Result, ensure, error};
use crate::id::ReadId;
use crate::limits::DEVICE_STEP_BYTES;
use crate::memory::device::Direction;
use crate::order::Party;
use crate::os::thread::lock;
use crate::transport::Completion;
use crate::transport::device::{DeviceOwnerEnd, DeviceReaderEnd, DeviceTarget, Source, decode, encode};
use crate::wire::device::Landing;
use crate::wire::message::Transport;

/// Where a reader finds a piece.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Terms {
    party: Party,
    channel: u64,
}

pub(crate) struct Owner {
    transport: Transport,
    desk: Arc<Desk>,
    channel: u64,
    /// Those of the devices whose memory it has accepted.
    stations: Vec<Arc<Station>>,
}

impl Owner {
    pub fn new(transport: Transport, desk: Arc<Desk>) -> Result<Self> {
        Ok(Self { transport, desk, channel: crate::os::random_u64()?, stations: Vec::new() })
    }
}

impl DeviceOwnerEnd for Owner {
    fn accept(&mut self, source: &Source, landing: &Landing) -> Result<Vec<u8>> {
        let device = source.sg_list.device();
        let accelerator = source.view.accelerator().filter(|_| self.transport.serves(device));
        let accelerator = accelerator.ok_or_else(|| error!(Unsupported, "the offer is on {device}"))?;
        let theirs = landing.berth.clone().unwrap_or_else(|| Err(error!(Io, "it named no queue")));
        let (theirs, station) =
            (theirs.map_err(|error| error.context("the reader"))?, self.desk.station(accelerator)?);
        let ours = station.berth;
        ensure!(
            ours.device != theirs.device || ours == theirs,
            Unsupported,
            "the two processes share one device"
        );
        if !self.stations.iter().any(|known| Arc::ptr_eq(known, &station)) {
            self.stations.push(Arc::clone(&station));
        }
        Ok(encode(&Terms { party: station.party(), channel: self.channel }))
    }

    fn serve(&mut self, read: ReadId, mut sources: Vec<Source>, _: &Landing) {
        for station in &self.stations {
            let own =
                sources.extract_if(.., |source| source.sg_list.device() == station.accelerator.device());
            let own = own.map(|source| (source.index, Arc::new(source))).collect();
            lock(&station.sources).insert((self.channel, read), own);
        }
    }

    fn recall(&mut self, read: ReadId, index: u32) {
        for station in &self.stations {
            let source =
                lock(&station.sources).get_mut(&(self.channel, read)).and_then(|own| own.remove(&index));
            drop(source);
        }
    }

    fn release(&mut self, read: ReadId) {
        for station in &self.stations {
            let sources = lock(&station.sources).remove(&(self.channel, read));
            drop(sources);
        }
    }

    fn handle_note(&mut self, _: &[u8]) -> Result<()> {
        Err(error!(Io, "it sent a note, which {} does not use", self.transport))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        for station in &self.stations {
            let sources: Vec<_> = lock(&station.sources).extract_if(|key, _| key.0 == self.channel).collect();
            drop(sources);
        }
    }
}

pub(crate) struct Reader {
    desk: Arc<Desk>,
    route: Arc<dyn Route>,
    /// One task for each of the owner's devices.
    pulls: FxHashMap<ReadId, Vec<Weak<Task>>>,
}

impl Reader {
    pub fn new(desk: Arc<Desk>, route: Arc<dyn Route>) -> Self {
        Self { desk, route, pulls: FxHashMap::default() }
    }

    fn start(
        &mut self,
        read: ReadId,
        targets: Vec<DeviceTarget>,
        completion: &Arc<Completion>,
    ) -> Result<()> {
        let mut by_terms = BTreeMap::<Terms, Vec<_>>::new();
        for target in targets {
            by_terms.entry(decode(&target.terms)?).or_default().push(target);
        }
        for (Terms { party, channel }, targets) in by_terms {
            let accelerator =
                targets[0].view.accelerator().ok_or_else(|| error!(Io, "it granted an empty piece"))?;
            let station = self.desk.station(accelerator)?;
            let steps =
                cut(targets.iter().map(|target| (target.index, target.sg_list.len())), DEVICE_STEP_BYTES);
            let pieces = targets.into_iter().map(|target| (target.index, target.sg_list, target.view));
            let task = Task::new(pieces, Arc::clone(completion));
            if party == station.party() {
                copy_within(&station, channel, read, task);
                continue;
            }
            let share = |parts| Share::new(&task, Load::Parcel(Arc::new(Parcel { channel, read, parts })));
            let errand = Errand::Pull(steps.into_iter().map(share).collect());
            station.post(Command::Run(Some((party, Arc::clone(&self.route))), errand));
            self.pulls.entry(read).or_default().push(Arc::downgrade(&task));
        }
        Ok(())
    }
}

/// A device cannot be its own partner. A piece that has been recalled is left out, and fails the reader's check.
fn copy_within(station: &Station, channel: u64, read: ReadId, task: Arc<Task>) {
    let Some(memory) = task.memory() else { return };
    let pair = |(&index, target): (&u32, &crate::layout::SgList)| {
        let source = station.source(channel, read, index)?;
        Some(((source.sg_list.clone(), memory.target(index, 0..target.len())), source))
    };
    let (pairs, sources): (Vec<_>, Vec<_>) = memory.sg_lists.iter().filter_map(pair).unzip();
    if pairs.iter().any(|(source, target)| source.len() != target.len()) {
        return task.fail(&error!(Io, "it granted a piece of another length"));
    }
    let done = move |result: Result<()>| {
        result.err().inspect(|error| task.fail(error));
        drop((sources, memory));
    };
    // SAFETY: `done` holds the sources and the targets.
    unsafe { station.accelerator.copy(Direction::OnDevice, pairs, done) };
}

impl DeviceReaderEnd for Reader {
    unsafe fn pull(&mut self, read: ReadId, targets: Vec<DeviceTarget>, completion: Arc<Completion>) {
        self.pulls.retain(|_, tasks| tasks.iter().any(|task| task.strong_count() > 0));
        if let Err(error) = self.start(read, targets, &completion) {
            completion.abort(&error);
            self.abort(read);
        }
    }

    /// The steps that have been requested still run, into staging memory, which keeps their communicator.
    fn abort(&mut self, read: ReadId) {
        let aborted = error!(Cancelled, "the read was given up");
        self.pulls
            .remove(&read)
            .iter()
            .flatten()
            .filter_map(Weak::upgrade)
            .for_each(|task| task.fail(&aborted));
    }

    fn handle_note(&mut self, _: &[u8]) -> Result<()> {
        Err(error!(Io, "it sent a note, which this transport does not use"))
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.pulls.keys().copied().collect::<Vec<_>>().into_iter().for_each(|read| self.abort(read));
    }
}
