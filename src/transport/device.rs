//! The back ends that move pieces from one device's memory to another's.
//!
//! A link has one such channel for each transport, beside its host channel and made at first use.
//! The two ends talk in control messages of their own over the link. What no device channel takes is staged.

use std::sync::{Arc, Mutex};

use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::ordered::{Dialer, QueueHandles};
use super::{Completion, Target};
use crate::error::{Result, error};
use crate::id::{PeerId, ReadId};
use crate::layout::SgList;
use crate::memory::View;
use crate::memory::device::UseGuard;
use crate::os::fork::PerProcess;
use crate::os::thread::lock;
use crate::wire::device::TargetDevice;
use crate::wire::message::Transport;

/// A granted piece, never empty. Its offer is not seen to end, nor its peer to close, while this lives.
pub(crate) struct DeviceSource {
    /// Its position in the `Ask`.
    pub index: u32,
    pub view: View,
    pub sg_list: SgList,
    /// Of its offer and of its peer. They drop after the view.
    pub _guards: [Option<Arc<UseGuard>>; 2],
}

/// Names an owner's end in this process, by a number that its transport chooses.
pub(super) type ChannelId = (Transport, u64);
type SourcesByIndex = FxHashMap<u32, Arc<DeviceSource>>;

static SERVED: PerProcess<Mutex<FxHashMap<(ChannelId, ReadId), SourcesByIndex>>> = PerProcess::new();

/// The pieces that one owner's end serves, where other threads of this process can find them.
///
/// Dropping a source may run the caller's code, so that never happens under the table's lock.
pub(crate) struct ServedSources {
    channel: ChannelId,
    reads: FxHashSet<ReadId>,
}

impl ServedSources {
    pub fn new(channel: ChannelId) -> Self {
        Self { channel, reads: FxHashSet::default() }
    }

    /// `None` once the piece has been recalled, or its read released.
    pub fn find(channel: ChannelId, read: ReadId, index: u32) -> Option<Arc<DeviceSource>> {
        lock(SERVED.get()).get(&(channel, read))?.get(&index).cloned()
    }

    pub fn insert(&mut self, read: ReadId, sources: Vec<DeviceSource>) {
        let sources = sources.into_iter().map(|source| (source.index, Arc::new(source))).collect();
        self.reads.insert(read);
        let _replaced = lock(SERVED.get()).insert((self.channel, read), sources);
    }

    pub fn recall(&mut self, read: ReadId, index: u32) {
        let _source = lock(SERVED.get()).get_mut(&(self.channel, read)).and_then(|all| all.remove(&index));
    }

    pub fn release(&mut self, read: ReadId) {
        let _sources = self.reads.take(&read).map(|read| lock(SERVED.get()).remove(&(self.channel, read)));
    }
}

impl Drop for ServedSources {
    fn drop(&mut self) {
        self.reads.clone().into_iter().for_each(|read| self.release(read));
    }
}

/// Its locator is what the owner's end returned from `accept`.
pub(crate) type DeviceTarget = Target<Vec<u8>>;

/// The end whose memory is read. No method blocks. Dropping it releases every read.
pub(crate) trait DeviceOwnerEnd: Send {
    /// The piece's locator, for the reader's end, if this channel takes the piece, or else why it does not.
    fn accept(&mut self, source: &DeviceSource, target_device: &TargetDevice) -> Result<Vec<u8>>;

    /// Hands over the accepted pieces of a read. The caller's work on them has ended.
    fn serve(&mut self, read: ReadId, sources: Vec<DeviceSource>, target_device: &TargetDevice);

    /// Where it keeps what it serves. A source that leaves there drops as soon as the device has let go of it.
    fn sources(&mut self) -> &mut ServedSources;

    fn handle_control(&mut self, message: &[u8]) -> Result<()>;
}

/// The end whose memory is written. No method blocks. Dropping it aborts every pull.
///
/// The link notices a silent owner, but it is for the end to notice that a pull is stuck.
pub(crate) trait DeviceReaderEnd: Send {
    /// Starts moving bytes to targets on one device, on which the caller's work has ended. The end tells
    /// `completion` how far it has written.
    ///
    /// # Safety
    /// The targets stay writable until the completion fires.
    unsafe fn pull(&mut self, read: ReadId, targets: Vec<DeviceTarget>, completion: Arc<Completion>);

    /// Drops a pull whose completion has been aborted, without waiting for the owner.
    fn abort(&mut self, read: ReadId);

    fn handle_control(&mut self, message: &[u8]) -> Result<()>;

    /// Once it is false, later reads do not ask for this transport.
    fn is_usable(&self) -> bool {
        true
    }
}

/// What an end knows of its link.
pub(crate) struct ChannelContext {
    pub reader: PeerId,
    pub outbox: Arc<Outbox>,
    pub device_queues: Arc<QueueHandles>,
    /// At the reader's end: it dials the owner's device queues.
    pub dialer: Option<Arc<dyn Dialer>>,
}

pub(crate) fn open_owner(transport: Transport, context: ChannelContext) -> Result<Box<dyn DeviceOwnerEnd>> {
    (transport.device_spec()?.open_owner)(transport, context)
}

pub(crate) fn open_reader(transport: Transport, context: ChannelContext) -> Result<Box<dyn DeviceReaderEnd>> {
    (transport.device_spec()?.open_reader)(context)
}

/// Takes control messages to the other end, in order, from any thread.
///
/// Those from `accept` and `serve` precede the grant.
pub(crate) struct Outbox {
    messages: Mutex<Vec<Vec<u8>>>,
    wake: Box<dyn Fn() + Send + Sync>,
}

impl Outbox {
    /// `wake` is called when there is something to take.
    pub fn new(wake: impl Fn() + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { messages: Mutex::default(), wake: Box::new(wake) })
    }

    pub fn send(&self, message: &impl Serialize) {
        let mut outbox = lock(&self.messages);
        outbox.push(encode(message));
        let first = outbox.len() == 1;
        drop(outbox);
        if first {
            (self.wake)();
        }
    }

    pub fn take(&self) -> Vec<Vec<u8>> {
        std::mem::take(&mut lock(&self.messages))
    }
}

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("control messages and locators are plain data")
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|cause| error!(Io, "its device channel sent nonsense: {cause}"))
}
