//! DLPack's layouts under names of our own, so that the header can sit beside any `dlpack.h`.
#![allow(dead_code, reason = "most constants are only for C callers")]

use std::ffi::{c_char, c_void};

use super::args::{self, Out};
use super::guard::{ensure, guard};
use super::status::tw_status;
use crate::{DType, Error};

/// Values of `tw_dtype.code`. DLPack's other codes work too; see `tw_dtype_from_name`.
pub const TW_DTYPE_INT: u8 = 0;
pub const TW_DTYPE_UINT: u8 = 1;
pub const TW_DTYPE_FLOAT: u8 = 2;
pub const TW_DTYPE_BFLOAT: u8 = 4;
pub const TW_DTYPE_COMPLEX: u8 = 5;
pub const TW_DTYPE_BOOL: u8 = 6;
/// Room for any dtype's name and its NUL.
pub const TW_DTYPE_NAME_BYTES: usize = 64;

/// The `tw_device.device_type` of host memory.
pub const TW_DEVICE_CPU: i32 = 1;
/// The device type of an NVIDIA GPU.
pub const TW_DEVICE_CUDA: i32 = 2;
/// The device type of an Ascend NPU: DLPack's `kDLExtDev`, as torch_npu has it.
pub const TW_DEVICE_NPU: i32 = 12;
/// In `tw_dlmanaged_versioned.flags`: the memory must not be written.
pub const TW_DLPACK_READ_ONLY: u64 = 1;
/// In `tw_dlmanaged_versioned.flags`: the memory is a copy that the producer made for this export.
pub const TW_DLPACK_IS_COPIED: u64 = 2;

/// An element type, laid out as `DLDataType`: float16 is `{TW_DTYPE_FLOAT, 16, 1}`. An element is a
/// whole number of bytes.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct tw_dtype {
    pub code: u8,
    pub bits: u8,
    pub lanes: u16,
}

/// Where memory lives, laid out as `DLDevice`: host memory is `{TW_DEVICE_CPU, 0}`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tw_device {
    pub device_type: i32,
    pub device_id: i32,
}

/// A tensor's description, laid out as `DLTensor`. A pointer to a `DLTensor` or a `DLManagedTensor`
/// may be cast to a pointer to this.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tw_dltensor {
    pub data: *mut c_void,
    pub device: tw_device,
    pub ndim: i32,
    pub dtype: tw_dtype,
    pub shape: *const i64,
    /// In elements. NULL means row-major.
    pub strides: *const i64,
    /// From `data` to the first element.
    pub byte_offset: u64,
}

/// Laid out as `DLManagedTensor`.
#[repr(C)]
pub struct tw_dlmanaged {
    pub dl_tensor: tw_dltensor,
    pub manager_ctx: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(managed: *mut tw_dlmanaged)>,
}

/// Laid out as `DLManagedTensorVersioned`.
#[repr(C)]
pub struct tw_dlmanaged_versioned {
    pub version_major: u32,
    pub version_minor: u32,
    pub manager_ctx: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(managed: *mut tw_dlmanaged_versioned)>,
    pub flags: u64,
    pub dl_tensor: tw_dltensor,
}

/// The DLPack release whose layouts and dtype codes these are.
pub(super) const DLPACK_MAJOR: u32 = 1;
pub(super) const DLPACK_MINOR: u32 = 1;

impl From<DType> for tw_dtype {
    fn from(dtype: DType) -> Self {
        Self { code: dtype.code(), bits: dtype.bits(), lanes: dtype.lanes() }
    }
}

impl TryFrom<tw_dtype> for DType {
    type Error = Error;

    fn try_from(dtype: tw_dtype) -> Result<Self, Error> {
        Self::new(dtype.code, dtype.bits, dtype.lanes)
    }
}

/// The dtype with one of PyTorch's names, such as "bfloat16" or "float8_e4m3fn".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_dtype_from_name(name: *const c_char, out_dtype: *mut tw_dtype) -> tw_status {
    guard(|| {
        // SAFETY: the header's rules cover both pointers.
        let (name, out) = unsafe { (args::text(name, "name")?, Out::new(out_dtype, "out_dtype")?) };
        out.put(name.parse::<DType>()?.into())
    })
}

/// Writes the dtype's name and a NUL into `out_name`, which has room for `capacity` bytes.
/// `TW_DTYPE_NAME_BYTES` is always enough.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_dtype_name(dtype: tw_dtype, capacity: usize, out_name: *mut c_char) -> tw_status {
    guard(|| {
        // SAFETY: the header's rules cover the pointer.
        let out = unsafe { Out::array(out_name.cast::<u8>(), capacity, "out_name") }?;
        let name = DType::try_from(dtype)?.to_string();
        let fits = name.len() < capacity;
        ensure!(fits, TW_INVALID_ARGUMENT, "{capacity} bytes cannot hold \"{name}\" and a NUL");
        out.put_all(name.bytes().chain([0]))
    })
}
