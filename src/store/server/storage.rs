//! A store's arena and spill file, and the threads that do the table's slow jobs on them.

use std::sync::Arc;

use crate::error::Result;
use crate::memory::Arena;
use crate::progress::Mailer;
use crate::store::{JobResult, SpillFile, Table, TableJob};
use crate::transport::Workers;

/// Threads for the disk and for new pages, apart from those that serve readers.
const JOB_THREADS: usize = 2;

pub(crate) struct Storage {
    pub(super) arena: Arena,
    len_bytes: u64,
    /// With how much may lie in it.
    spill: Option<(Arc<SpillFile>, u64)>,
    threads: Arc<Workers>,
}

impl Storage {
    pub fn new(len_bytes: u64, spill: Option<(SpillFile, u64)>) -> Result<Self> {
        let spill = spill.map(|(file, spill_bytes)| (Arc::new(file), spill_bytes));
        let arena = Arena::new(len_bytes.max(1))?;
        Ok(Self { arena, len_bytes, spill, threads: Workers::new(JOB_THREADS)? })
    }

    pub(super) fn new_table<W>(&self) -> Table<W> {
        Table::new(self.len_bytes, self.spill.as_ref().map_or(0, |spill| spill.1))
    }

    /// Whether the store's size is 0. Peers are then told of no store.
    pub fn is_empty(&self) -> bool {
        self.len_bytes == 0
    }

    pub(super) fn spills(&self) -> bool {
        self.spill.is_some()
    }

    pub(super) fn start(&self, job: TableJob, mailer: &Mailer<JobResult>) {
        let (arena, spill) = (self.arena.clone(), self.spill.clone());
        let file = move || spill.clone().expect("a store without a spill file has no room on disk").0;
        self.threads.offload(mailer, move || match job {
            TableJob::Populate { start, needed, wanted } => {
                let up_to = |end| arena.populate(start..end).map(|()| end);
                JobResult::Populated(up_to(wanted).or_else(|_| up_to(needed)))
            }
            TableJob::Spill(extents) => {
                // SAFETY: the table's extents lie in its arena.
                let write = |(id, extent)| (id, unsafe { file().write(&arena, extent) });
                JobResult::Spilled(extents.into_iter().map(write).collect())
            }
            TableJob::Load(id, extent, checksum) => {
                // SAFETY: the extent lies in the arena, and the table has taken it for this job alone.
                let result = unsafe { file().read(&arena, extent, checksum) };
                let result = result.inspect_err(|error| tracing::warn!(%error, "lost a spilled value"));
                JobResult::Loaded(id, result)
            }
        });
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        self.threads.stop();
    }
}
