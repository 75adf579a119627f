//! HCCL and the ACL runtime of Ascend, loaded at run time. Nothing is linked, so a program that uses
//! this crate starts anywhere.

#![allow(non_camel_case_types, non_snake_case)]

mod acl;
mod hccl;

use std::path::Path;
use std::sync::OnceLock;

pub use acl::*;
pub use hccl::*;
pub use sys_loader::LoadError;
use sys_loader::{Library, message};

impl Acl {
    /// Loads `path`, or without one `libascendcl.so` or its successor `libacl_rt.so`. The first
    /// success serves every later call.
    pub fn load(path: Option<&Path>) -> Result<&'static Self, LoadError> {
        static LOADED: OnceLock<Acl> = OnceLock::new();
        load(&LOADED, path, &["libascendcl.so", "libacl_rt.so"], Self::resolve)
    }

    /// An error's name, with the calling thread's last message, which this clears.
    pub fn describe(&self, error: aclError) -> String {
        // SAFETY: the function returns NULL or a C string.
        explained(error, unsafe { message((self.aclGetRecentErrMsg)()) })
    }
}

impl Hccl {
    /// Loads `path`, or without one `libhccl.so`. The first success serves every later call.
    pub fn load(path: Option<&Path>) -> Result<&'static Self, LoadError> {
        static LOADED: OnceLock<Hccl> = OnceLock::new();
        load(&LOADED, path, &["libhccl.so"], Self::resolve)
    }

    /// A result's name, with the library's words for it.
    pub fn describe(&self, result: HcclResult) -> String {
        // SAFETY: the function returns NULL or a C string.
        let text = self.HcclGetErrorString.map(|function| unsafe { message(function(result)) });
        explained(result, text.unwrap_or_default())
    }
}

fn load<T>(
    loaded: &'static OnceLock<T>,
    path: Option<&Path>,
    sonames: &[&str],
    resolve: unsafe fn(&Library) -> Result<T, LoadError>,
) -> Result<&'static T, LoadError> {
    if let Some(table) = loaded.get() {
        return Ok(table);
    }
    // SAFETY: whoever installs or names the library vouches that it is the vendor's, and the
    // declarations are checked against the vendor's headers.
    let table = unsafe { resolve(&Library::open(path, sonames)?) }?;
    Ok(loaded.get_or_init(|| table))
}

fn explained(code: impl std::fmt::Debug, text: String) -> String {
    if text.is_empty() { format!("{code:?}") } else { format!("{code:?}: {text}") }
}

impl HcclRootInfo {
    /// For `HcclGetRootInfo` to fill.
    pub const ZERO: Self = Self { internal: [0; HCCL_ROOT_INFO_BYTES] };
}

impl HcclCommConfig {
    /// What the header's inline `HcclCommConfigInit` makes, with this buffer size.
    pub fn with_buffer(megabytes: u32) -> Self {
        let mut reserved = [0; 24];
        reserved[..8].copy_from_slice(&(size_of::<Self>() as u64).to_ne_bytes());
        reserved[8..12].copy_from_slice(&HCCL_COMM_CONFIG_MAGIC_WORD.to_ne_bytes());
        reserved[12..16].copy_from_slice(&HCCL_COMM_CONFIG_VERSION.to_ne_bytes());
        Self {
            reserved,
            hcclBufferSize: megabytes,
            hcclDeterministic: 0,
            hcclCommName: [0; 128],
            hcclUdi: [0; 128],
            hcclOpExpansionMode: 0,
            hcclRdmaTrafficClass: HCCL_COMM_TRAFFIC_CLASS_CONFIG_NOT_SET,
            hcclRdmaServiceLevel: HCCL_COMM_SERVICE_LEVEL_CONFIG_NOT_SET,
            hcclWorldRankID: 0,
            hcclJobID: 0,
        }
    }
}

impl aclrtPtrAttributes {
    /// For `aclrtPointerGetAttributes` to fill.
    pub const UNKNOWN: Self = Self {
        location: aclrtMemLocation { id: 0, r#type: ACL_MEM_LOCATION_TYPE_UNREGISTERED },
        pageSize: 0,
        rsv: [0; 4],
    };
}
