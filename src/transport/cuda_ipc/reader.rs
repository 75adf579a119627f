//! The reader's end: it opens what a pull needs, then copies in batches.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use rustc_hash::FxHashMap;

use super::import::{Import, ReceivedExport, Remote};
use super::{ControlMessage, Locator, latch};
use crate::error::{Result, ensure, error};
use crate::id::{PeerId, ReadId};
use crate::layout::SgList;
use crate::memory::device::{Accelerator, DeviceStream, Direction};
use crate::os::Fd;
use crate::os::thread::lock;
use crate::transport::device::{
    ChannelContext, DeviceReaderEnd, DeviceSource, DeviceTarget, ServedSources, decode,
};
use crate::transport::{Completion, PieceFailure};
use crate::wire::message::Transport;

/// An abort is noticed between batches, and other pulls get their turns.
const BATCH_BYTES: u64 = 256 << 20;
const BATCH_RUNS: u64 = 1 << 14;
/// The second batch keeps the device busy while the end of the first is noticed.
const BATCHES_IN_FLIGHT: usize = 2;

enum Origin {
    Local(Arc<DeviceSource>),
    Remote(Arc<Remote>),
}

struct PieceCopy {
    index: u32,
    target: SgList,
    /// `None` if the owner is in this process.
    remote: Option<Arc<Remote>>,
    /// The length of the runs on the side that has the shorter ones.
    run_bytes: u64,
}

fn local_source(reader: PeerId, read: ReadId, index: u32) -> Option<Arc<DeviceSource>> {
    ServedSources::find((Transport::CudaIpc, reader.get()), read, index)
}

struct Pull {
    reader: PeerId,
    read: ReadId,
    accelerator: &'static Accelerator,
    /// What no batch has taken yet.
    left: Mutex<VecDeque<(Arc<PieceCopy>, Range<u64>)>>,
    completion: Arc<Completion>,
}

impl Pull {
    fn fail(&self, piece: &PieceCopy, range: &Range<u64>, error: crate::Error, is_retryable: bool) {
        self.completion.add_failure(PieceFailure { index: piece.index, error, is_retryable });
        self.completion.settle(range.end - range.start);
    }

    fn next_batch(&self) -> Vec<(Arc<PieceCopy>, Range<u64>, Origin)> {
        let (mut left, mut batch, mut bytes, mut runs) = (lock(&self.left), Vec::new(), 0, 0);
        while bytes < BATCH_BYTES
            && runs < BATCH_RUNS
            && let Some((piece, range)) = left.pop_front()
        {
            let local = || local_source(self.reader, self.read, piece.index).map(Origin::Local);
            let Some(origin) = piece.remote.clone().map(Origin::Remote).or_else(local) else {
                self.fail(&piece, &range, error!(Withdrawn, "it withdrew the offer during the read"), false);
                continue;
            };
            let len =
                (range.end - range.start).min(BATCH_BYTES).min(piece.run_bytes.saturating_mul(BATCH_RUNS));
            let end = range.start + len;
            if end < range.end {
                left.push_front((Arc::clone(&piece), end..range.end));
            }
            (bytes, runs) = (bytes + len, runs + len.div_ceil(piece.run_bytes));
            self.completion.touch(piece.index, end);
            batch.push((piece, range.start..end, origin));
        }
        batch
    }

    fn start(self) {
        std::iter::repeat_n(Arc::new(self), BATCHES_IN_FLIGHT).for_each(Self::submit_batch);
    }

    fn submit_batch(self: Arc<Self>) {
        let batch = Arc::new(if self.completion.is_aborted() { Vec::new() } else { self.next_batch() });
        if batch.is_empty() {
            return;
        }
        let queued = Arc::clone(&batch);
        let enqueue = move |stream: &DeviceStream| {
            let mut translated = Ok(());
            let steps = queued.iter().flat_map(|(piece, range, origin)| {
                let source = match origin {
                    Origin::Local(source) => &source.sg_list,
                    Origin::Remote(remote) => &remote.sg_list,
                };
                source.device_steps(range.clone(), &piece.target, range.start).map(move |step| match origin {
                    Origin::Local(_) => Ok(step),
                    Origin::Remote(remote) => remote.translate(step),
                })
            });
            let steps = steps.map_while(|step| step.map_err(|error| translated = Err(error)).ok());
            // SAFETY: until the batch has ended it holds the sources, and the pull holds the completion.
            unsafe { stream.copy(Direction::OnDevice, steps) }.and(translated)
        };
        self.accelerator.dma.submit(Direction::OnDevice, enqueue, move |copied| {
            for (piece, range, _) in &*batch {
                match &copied {
                    Ok(()) => self.completion.settle(range.end - range.start),
                    Err(error) => self.fail(piece, range, error.clone(), false),
                }
            }
            drop(batch);
            self.submit_batch();
        });
    }
}

/// A pull that waits for the worker, which may be busy for long. An abort takes it out.
type Unopened = Arc<Mutex<Option<Pull>>>;

pub(super) struct Reader {
    context: ChannelContext,
    exports: FxHashMap<u64, (Arc<ReceivedExport>, Vec<Arc<Import>>)>,
    pulls: FxHashMap<ReadId, (Weak<Completion>, Unopened)>,
    /// Taken at the first export.
    latch: Option<Arc<Fd>>,
    /// A handle could not be opened.
    refused: Arc<AtomicBool>,
}

impl Reader {
    pub fn new(context: ChannelContext) -> Self {
        let (exports, pulls, refused) = Default::default();
        Self { context, exports, pulls, latch: None, refused }
    }

    fn import(&mut self, id: u64, gpu: &'static Accelerator) -> Result<Arc<Import>> {
        let unsent = || error!(Io, "the owner named an export that it has not sent");
        let (received, imports) = self.exports.get_mut(&id).ok_or_else(unsent)?;
        if let Some(import) = imports.iter().find(|import| import.accelerator.device() == gpu.device()) {
            return Ok(Arc::clone(import));
        }
        Ok(Arc::clone(imports.push_mut(Arc::new(Import::new(received, gpu)))))
    }

    fn piece(&mut self, read: ReadId, target: DeviceTarget, gpu: &'static Accelerator) -> Result<PieceCopy> {
        let DeviceTarget { index, sg_list: target, locator, .. } = target;
        let (remote, source) = match decode(&locator)? {
            Locator::Local => {
                let source = local_source(self.context.reader, read, index);
                (None, source.map(|source| (source.sg_list.len(), source.sg_list.run_bytes())))
            }
            Locator::Exported { sg_list, exports } => {
                ensure!(sg_list.is_sound(), Io, "the owner described its memory wrongly");
                let imports = exports.into_iter().map(|id| self.import(id, gpu)).collect::<Result<_>>()?;
                let source = (sg_list.len(), sg_list.run_bytes());
                (Some(Arc::new(Remote::new(sg_list, imports, gpu))), Some(source))
            }
        };
        let (len, run_bytes) = source.unwrap_or((target.len(), u64::MAX));
        ensure!(len == target.len(), Io, "the owner granted {len} bytes for a piece of {}", target.len());
        Ok(PieceCopy { index, run_bytes: run_bytes.min(target.run_bytes()), target, remote })
    }

    fn plan(
        &mut self,
        read: ReadId,
        targets: Vec<DeviceTarget>,
        completion: &Arc<Completion>,
    ) -> Result<Pull> {
        let gpu = targets.first().and_then(|target| target.view.accelerator());
        let accelerator = gpu
            .filter(|gpu| Transport::CudaIpc.serves(gpu.device()))
            .ok_or_else(|| error!(Io, "the owner chose cuda_ipc for memory that is not on a GPU"))?;
        let pieces = targets.into_iter().map(|target| {
            let whole = 0..target.sg_list.len();
            Ok((Arc::new(self.piece(read, target, accelerator)?), whole))
        });
        let left = Mutex::new(pieces.collect::<Result<_>>()?);
        Ok(Pull { reader: self.context.reader, read, accelerator, left, completion: Arc::clone(completion) })
    }
}

impl DeviceReaderEnd for Reader {
    unsafe fn pull(&mut self, read: ReadId, targets: Vec<DeviceTarget>, completion: Arc<Completion>) {
        let pull = match self.plan(read, targets, &completion) {
            Ok(pull) => pull,
            Err(error) => return completion.abort(&error),
        };
        self.pulls.retain(|_, pull| pull.0.strong_count() > 0);
        let unopened = Unopened::default();
        self.pulls.insert(read, (Arc::downgrade(&completion), Arc::clone(&unopened)));
        let mut closed = Vec::new();
        for (piece, _) in &*lock(&pull.left) {
            let imports = piece.remote.iter().flat_map(|remote| &remote.imports);
            let imports = imports.filter(|import| !import.is_open());
            closed.extend(imports.map(|import| (piece.index, Arc::downgrade(import))));
        }
        if closed.is_empty() {
            return pull.start();
        }
        let (accelerator, refused) = (pull.accelerator, Arc::clone(&self.refused));
        *lock(&unopened) = Some(pull);
        accelerator.on_worker(move || {
            let failure =
                |(index, import): (u32, Weak<Import>)| Some((index, import.upgrade()?.open().err()?));
            let failures: FxHashMap<_, _> = closed.into_iter().filter_map(failure).collect();
            let Some(pull) = lock(&unopened).take() else { return };
            if let Some(error) = failures.values().next() {
                tracing::warn!(wanted = "cuda_ipc", reason = %error, "falling back to a slower transport");
                refused.store(true, Ordering::Relaxed);
            }
            lock(&pull.left).retain(|(piece, range)| {
                let Some(error) = failures.get(&piece.index) else { return true };
                pull.fail(piece, range, error!(Unsupported, "{error}"), true);
                false
            });
            pull.start();
        });
    }

    fn abort(&mut self, read: ReadId) {
        let pull = self.pulls.remove(&read).and_then(|(_, unopened)| lock(&unopened).take());
        drop(pull);
    }

    fn handle_control(&mut self, message: &[u8]) -> Result<()> {
        match decode(message)? {
            ControlMessage::Exported(export) => {
                let (id, outbox) = (export.id, Arc::clone(&self.context.outbox));
                let latch = self.latch.take().map_or_else(|| latch::take(export.latch), Ok)?;
                let _latch = Arc::clone(self.latch.insert(latch));
                self.exports.insert(id, (Arc::new(ReceivedExport { export, outbox, _latch }), Vec::new()));
            }
            ControlMessage::Unused(id) => _ = self.exports.remove(&id),
        }
        Ok(())
    }

    fn is_usable(&self) -> bool {
        !self.refused.load(Ordering::Relaxed)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        for (completion, unopened) in self.pulls.values() {
            if let Some(completion) = completion.upgrade() {
                completion.abort(&error!(PeerLost, "the link was closed"));
            }
            let pull = lock(unopened).take();
            drop(pull);
        }
    }
}
