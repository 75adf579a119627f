//! Transport codes, names and probing.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::ptr;

use super::args::Out;
use super::guard::{Failure, Outcome, c_string, guard, keep};
use super::status::tw_status;
use crate::Transport;

/// One of `TW_TRANSPORT_*`. They count up from 0, and later releases add more.
pub type tw_transport = u32;

/// Host memory on one machine.
pub const TW_TRANSPORT_SHM: tw_transport = 0;
/// Host memory anywhere.
pub const TW_TRANSPORT_TCP: tw_transport = 1;
/// InfiniBand and RoCE.
pub const TW_TRANSPORT_RDMA: tw_transport = 2;
/// This and the following are names only: `tw_transport_probe` reports them as unsupported.
pub const TW_TRANSPORT_CUDA_IPC: tw_transport = 3;
pub const TW_TRANSPORT_NCCL: tw_transport = 4;
pub const TW_TRANSPORT_HCCL: tw_transport = 5;

fn code_and_name(transport: Transport) -> (tw_transport, &'static CStr) {
    match transport {
        Transport::Shm => (TW_TRANSPORT_SHM, c"shm"),
        Transport::Tcp => (TW_TRANSPORT_TCP, c"tcp"),
        Transport::Rdma => (TW_TRANSPORT_RDMA, c"rdma"),
        Transport::CudaIpc => (TW_TRANSPORT_CUDA_IPC, c"cuda_ipc"),
        Transport::Nccl => (TW_TRANSPORT_NCCL, c"nccl"),
        Transport::Hccl => (TW_TRANSPORT_HCCL, c"hccl"),
    }
}

pub(super) fn from_code(code: tw_transport) -> Outcome<Transport> {
    let found = Transport::ALL.iter().copied().find(|&transport| code_and_name(transport).0 == code);
    found.ok_or_else(|| Failure::invalid(format!("{code} is not a tw_transport")))
}

pub(super) fn mask(transports: impl Iterator<Item = Transport>) -> u64 {
    transports.fold(0, |mask, transport| mask | 1 << code_and_name(transport).0)
}

/// The transport's name, such as "shm", or NULL past the last one. The string is static.
#[unsafe(no_mangle)]
pub extern "C" fn tw_transport_name(transport: tw_transport) -> *const c_char {
    from_code(transport).map_or(ptr::null(), |found| code_and_name(found).1.as_ptr())
}

/// `TW_OK` if the transport works on this machine; else the error says why not and what to do.
/// `*out_notes` tells what limits it, one note a line, and may be empty. The string lasts until
/// this thread's next probe.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_transport_probe(
    transport: tw_transport,
    out_notes: *mut *const c_char,
) -> tw_status {
    thread_local!(static NOTES: RefCell<CString> = RefCell::default());
    guard(|| {
        // SAFETY: the header's rules cover the pointer.
        let out = unsafe { Out::new(out_notes, "out_notes") }?;
        let notes = c_string(&from_code(transport)?.probe()?.join("\n"));
        out.put(keep(&NOTES, notes))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_transport_has_the_same_name_in_c() {
        for &transport in Transport::ALL {
            let (code, name) = code_and_name(transport);
            assert_eq!(name.to_str(), Ok(transport.name()));
            assert_eq!(from_code(code).unwrap(), transport);
        }
    }
}
