//! What the ordered transports need of a vendor's library. `nccl` and `hccl` provide it.

use std::path::PathBuf;
use std::sync::OnceLock;

use super::{hccl, nccl};
use crate::error::{Result, error};
use crate::layout::DType;
use crate::memory::device::DeviceStream;
use crate::os::env;
use crate::wire::group::ReduceOp;
use crate::wire::message::Transport;

/// One operation, on staging memory.
#[derive(Debug, Clone, Copy)]
pub(super) enum Call {
    Send {
        address: u64,
        len_bytes: u64,
        to: u32,
    },
    Receive {
        address: u64,
        len_bytes: u64,
        from: u32,
    },
    /// `count` elements land in `out`. If it `scatters`, `input` has that many for each rank.
    Reduce {
        input: u64,
        out: u64,
        count: u64,
        dtype: DType,
        op: ReduceOp,
        scatters: bool,
    },
}

/// `make_id` and `create` run on the device's worker.
pub(super) trait Library: Send + Sync {
    fn reduces(&self, dtype: DType, op: ReduceOp) -> bool;

    /// Whether communicators must be made without our configuration. A failed `create` may change it.
    fn is_plain(&self) -> bool {
        false
    }

    /// Whether the first call in each direction blocks its thread until the partner makes its own.
    fn connects_on_the_host(&self) -> bool {
        false
    }

    /// What all ranks pass to one `create`.
    fn make_id(&self, plain: bool) -> Result<Vec<u8>>;

    /// It may block until every rank has come, or return a communicator that has yet to settle.
    fn create(
        &'static self,
        id: &[u8],
        rank: u32,
        size: u32,
        stream: DeviceStream,
    ) -> Result<Box<dyn Communicator>>;
}

/// It stays on the device's worker. After any error, only `abort` is left.
pub(super) trait Communicator: Send {
    fn stream(&self) -> &DeviceStream;

    /// # Safety
    /// The call's memory is the device's, and is not used otherwise until the call has ended or has been aborted.
    unsafe fn issue(&mut self, call: Call) -> Result<()>;

    /// Whether its creation, or the last call's way onto the stream, is complete.
    fn has_settled(&mut self) -> Result<bool>;

    /// Destroys it whatever the other ranks do. False if a call may still write for a moment, and an
    /// error if it may go on for good.
    fn abort(self: Box<Self>, is_busy: bool) -> Result<bool>;
}

/// Loads it on the first call. The outcome stands for the life of the process.
pub(super) fn library(transport: Transport) -> Result<&'static dyn Library> {
    static LOADED: [OnceLock<Result<Box<dyn Library>>>; 2] = [const { OnceLock::new() }; 2];
    let (loaded, variable, load): (_, _, fn(Option<PathBuf>) -> _) = match transport {
        Transport::Nccl => (&LOADED[0], "NCCL_LIBRARY", nccl::load),
        Transport::Hccl => (&LOADED[1], "HCCL_LIBRARY", hccl::load),
        _ => return Err(error!(Unsupported, "{transport} has no collective library")),
    };
    let loaded = loaded.get_or_init(|| load(env::text(variable)?.map(PathBuf::from)));
    loaded.as_deref().map_err(Clone::clone)
}
