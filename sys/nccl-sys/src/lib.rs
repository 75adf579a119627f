//! NCCL, loaded at run time. Nothing is linked, so a program that uses this crate starts anywhere.

#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals)]

mod abi;

use std::ffi::c_int;
use std::path::Path;
use std::ptr;
use std::sync::OnceLock;

pub use abi::*;
pub use sys_loader::LoadError;
use sys_loader::{Library, message};

const OLDEST_VERSION: c_int = 21800;

impl Nccl {
    /// Loads `path`, or without one `libnccl.so.2`. The first success serves every later call.
    ///
    /// The first `libnccl.so.2` in a process also serves PyTorch, so load as late as possible.
    pub fn load(path: Option<&Path>) -> Result<&'static Self, LoadError> {
        static LOADED: OnceLock<Nccl> = OnceLock::new();
        if let Some(nccl) = LOADED.get() {
            return Ok(nccl);
        }
        // SAFETY: whoever installs or names the library vouches that it is NCCL.
        let library = unsafe { Library::open(path, &["libnccl.so.2"]) }?;
        // The version comes first: it explains an old library better than a missing symbol does.
        // SAFETY: every NCCL 2 declares the function so.
        let version = ask_version(unsafe { library.function("ncclGetVersion") }?);
        if version < OLDEST_VERSION {
            let (found, oldest) = (version_text(version), version_text(OLDEST_VERSION));
            return Err(LoadError::Version { library: library.name().to_owned(), found, oldest });
        }
        // SAFETY: the declarations are checked against the vendor's header.
        let nccl = unsafe { Self::resolve(&library) }?;
        Ok(LOADED.get_or_init(|| nccl))
    }

    /// The loaded library's version, such as `2.28.9`.
    pub fn version(&self) -> String {
        version_text(ask_version(self.ncclGetVersion))
    }

    /// A result's name, with the library's words for it and for its last error.
    pub fn describe(&self, result: ncclResult_t) -> String {
        // SAFETY: both return C strings of the library's, and the second ignores its argument.
        let (text, last) = unsafe {
            (message((self.ncclGetErrorString)(result)), message((self.ncclGetLastError)(ptr::null_mut())))
        };
        if last.is_empty() { format!("{result:?}: {text}") } else { format!("{result:?}: {text}: {last}") }
    }
}

fn ask_version(function: unsafe extern "C" fn(*mut c_int) -> ncclResult_t) -> c_int {
    let mut version = 0;
    // SAFETY: the pointer is to a local.
    unsafe { function(&mut version) };
    version
}

fn version_text(code: c_int) -> String {
    // Up to 2.8 the minor version had one digit.
    let major = if code < 10_000 { 1_000 } else { 10_000 };
    format!("{}.{}.{}", code / major, code % major / 100, code % 100)
}

impl ncclUniqueId {
    /// For `ncclGetUniqueId` to fill.
    pub const ZERO: Self = Self { internal: [0; NCCL_UNIQUE_ID_BYTES] };
}

impl ncclConfig_t {
    /// `NCCL_CONFIG_INITIALIZER` with `blocking = 0`. Unset is `INT_MIN`, not zero.
    pub const NON_BLOCKING: Self = Self {
        size: size_of::<Self>(),
        magic: NCCL_CONFIG_MAGIC,
        version: NCCL_VERSION_CODE,
        blocking: 0,
        cgaClusterSize: c_int::MIN,
        minCTAs: c_int::MIN,
        maxCTAs: c_int::MIN,
        netName: ptr::null(),
        splitShare: c_int::MIN,
        trafficClass: c_int::MIN,
        commName: ptr::null(),
        collnetEnable: c_int::MIN,
        CTAPolicy: c_int::MIN,
        shrinkShare: c_int::MIN,
        nvlsCTAs: c_int::MIN,
        nChannelsPerNetPeer: c_int::MIN,
        nvlinkCentricSched: c_int::MIN,
    };
}
