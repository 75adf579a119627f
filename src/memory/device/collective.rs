//! What the ordered transports need of a vendor's collective library, such as NCCL.

use super::DeviceStream;
use super::runtime::Handle;
use crate::error::Result;
use crate::layout::DType;
use crate::wire::group::ReduceOp;

/// One operation, on staging memory.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Call {
    /// Its bytes go to the rank `to`.
    Send { address: u64, len_bytes: u64, to: u32 },
    /// Its bytes come from the rank `from`.
    Receive { address: u64, len_bytes: u64, from: u32 },
    /// `count` elements land in `out`. If it `scatters`, `input` has that many for each rank.
    Reduce { input: u64, out: u64, count: u64, dtype: DType, op: ReduceOp, scatters: bool },
}

/// It stays on the device's worker. After any error, only [`Library::abort`] is left.
pub(crate) struct Communicator {
    pub(super) handle: Handle,
    pub stream: DeviceStream,
}

/// The methods from `make_id` on run on the device's worker, and take only this library's communicators.
pub(crate) trait Library: Send + Sync {
    fn reduces(&self, dtype: DType, op: ReduceOp) -> bool;

    /// Whether communicators must be made without our configuration. A failed `create` may change it.
    fn is_plain(&self) -> bool {
        false
    }

    /// Whether the first call in each direction blocks its thread until the partner makes its own.
    fn connects_on_the_host(&self) -> bool {
        false
    }

    /// The library takes processes that differ in this to be on different machines.
    fn host_id(&self) -> String {
        String::new()
    }

    /// What all ranks pass to one `create`.
    fn make_id(&self, plain: bool) -> Result<Vec<u8>>;

    /// It may block until every rank has come, or return a communicator that has yet to settle.
    fn create(&self, id: &[u8], rank: u32, size: u32, stream: DeviceStream) -> Result<Communicator>;

    /// # Safety
    /// The call's memory is the device's, and is not used otherwise until the call has ended or has been aborted.
    unsafe fn issue(&self, comm: &Communicator, call: Call) -> Result<()>;

    /// Whether a communicator's creation, or its last call's way onto the stream, is complete.
    fn has_settled(&self, comm: &Communicator) -> Result<bool>;

    /// Destroys a communicator whatever the other ranks do. False if a call may still write for a moment, and an
    /// error if it may go on for good.
    fn abort(&self, comm: Communicator, is_busy: bool) -> Result<bool>;
}
