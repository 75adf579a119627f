//! Devices, and the order of views behind the work on a stream.

use std::ffi::{c_char, c_void};

use super::args::{self, Out};
use super::dlpack::{TW_DEVICE_CPU, tw_device};
use super::guard::{Failure, Outcome, guard};
use super::handle::{Handle, tw_view};
use super::status::tw_status;
use super::view;
use crate::memory::device::{VENDORS, Vendor};
use crate::{Device, View};

/// As a stream: there is no work to wait for.
pub const TW_NO_STREAM: u64 = u64::MAX;

/// DLPack's types for pinned host memory of CUDA and ROCm, which is ordinary memory to us.
const PINNED_HOST_DEVICES: [i32; 2] = [3, 11];

impl From<Device> for tw_device {
    fn from(device: Device) -> Self {
        let device_type = Vendor::of(device).map_or(TW_DEVICE_CPU, |vendor| vendor.dlpack_types[0]);
        Self { device_type, device_id: device.ordinal().unwrap_or(0) as i32 }
    }
}

impl Device {
    pub(super) fn of_dlpack(tw_device { device_type, device_id }: tw_device) -> Outcome<Self> {
        if device_type == TW_DEVICE_CPU || PINNED_HOST_DEVICES.contains(&device_type) {
            return Ok(Self::Cpu);
        }
        let Some(vendor) = VENDORS.iter().find(|vendor| vendor.dlpack_types.contains(&device_type)) else {
            let names = VENDORS.each_ref().map(|vendor| vendor.name).join(" and ");
            return Err(Failure::unsupported(format!(
                "the tensor is on DLPack device type {device_type}; only host memory, {names} are supported"
            )));
        };
        let negative = |_| Failure::invalid(format!("device_id is negative: {device_id}"));
        u32::try_from(device_id).map(vendor.device).map_err(negative)
    }
}

/// The device of an option, where NULL is the host.
///
/// # Safety
/// `name` is NULL or a C string.
pub(super) unsafe fn named(name: *const c_char) -> Outcome<Device> {
    // SAFETY: by this function's contract.
    Ok(unsafe { args::optional_text(name, "device") }?.map_or(Ok(Device::Cpu), |name| name.parse())?)
}

/// Gives how many devices of a kind, "cuda" or "npu", this process sees. It loads their runtime, and
/// is `TW_UNSUPPORTED` if that is missing or too old.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_device_count(kind: *const c_char, out_count: *mut u32) -> tw_status {
    // SAFETY: the header's rules cover both pointers.
    guard(|| unsafe {
        let out = Out::new(out_count, "out_count")?;
        out.put(args::text(kind, "kind")?.parse::<Device>()?.count()?)
    })
}

/// Finds the device that an address belongs to. One that belongs to none counts as the host's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_device_of(address: *const c_void, out_device: *mut tw_device) -> tw_status {
    // SAFETY: the header's rules cover the output, and the address is only looked up.
    guard(|| unsafe { Out::new(out_device, "out_device") }?.put(Device::of(address.addr() as u64).into()))
}

/// Gives the device of each of `count` views.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_view_devices(
    views: *const tw_view,
    count: usize,
    out_devices: *mut tw_device,
) -> tw_status {
    // SAFETY: the header's rules cover both pointers.
    guard(|| unsafe {
        let out = Out::array(out_devices, count, "out_devices")?;
        out.put_all(view::views(views, count, "views")?.iter().map(|view| view.device().into()))
    })
}

/// New views of the same memory, which is read or written only after the work that is queued on
/// `stream` now. It records one event and does not block. Free each with `tw_view_free`.
///
/// `stream` is a `CUstream` or an `aclrtStream` of the views' device, 0 for the default stream, or
/// `TW_NO_STREAM`. A verb treats any other view of device memory as if it were after stream 0. Host
/// memory waits for no stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tw_view_after(
    views: *const tw_view,
    count: usize,
    stream: u64,
    out_views: *mut tw_view,
) -> tw_status {
    // SAFETY: the header's rules cover both pointers, and this function's contract the stream.
    guard(|| unsafe {
        let out = Out::array(out_views, count, "out_views")?;
        let mut views = view::views(views, count, "views")?;
        View::after_all(&mut views, (stream != TW_NO_STREAM).then_some(stream))?;
        out.put_all(tw_view::insert_all(views)?)
    })
}
