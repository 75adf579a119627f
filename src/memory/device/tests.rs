//! A device's threads, on a runtime that panics in one of its calls.

use std::ops::Range;
use std::sync::mpsc;
use std::time::Duration;

use super::ready::Fence;
use super::runtime::{Extent, Handle, Properties, Runs, Runtime};
use super::{Accelerator, Direction, Readiness, VENDORS};
use crate::error::{ErrorKind, Result};
use crate::layout::{CopyStep, DType, Device, SgList, Spec};
use crate::memory::{Tensor, View};

/// It has the name of the call, which panics on the device's own threads.
struct Panicking(&'static str);

impl Panicking {
    fn call<T: Default>(&self, name: &str) -> Result<T> {
        let is_ours = std::thread::current().name().is_some_and(|name| name.starts_with("tw-"));
        if is_ours && name == self.0 {
            crate::testing::planted::panic();
        }
        Ok(T::default())
    }
}

impl Runtime for Panicking {
    fn enter(&self) -> Result<Handle> {
        self.call("enter")
    }
    fn leave(&self, _: Handle) {}
    fn create_stream(&self) -> Result<Handle> {
        self.call("create_stream")
    }
    fn destroy_stream(&self, _: Handle, _: bool) {}
    fn is_idle(&self, _: Handle) -> Result<bool> {
        self.call("is_idle").map(|()| true)
    }
    fn record(&self, _: Handle) -> Result<Handle> {
        self.call("record")
    }
    fn has_fired(&self, _: Handle) -> Result<bool> {
        // A caller's own look finds it open, so that the device's thread watches it.
        let is_polled = std::thread::current().name() == Some("tw-dma");
        self.call("has_fired").map(|()| is_polled)
    }
    fn destroy_event(&self, _: Handle) {}
    fn allocate(&self, _: u64) -> Result<u64> {
        self.call("allocate")
    }
    unsafe fn free(&self, _: u64) {}
    fn pin(&self, _: u64) -> Result<View> {
        crate::testing::planted::panic()
    }
    fn inspect(&self, _: Range<u64>) -> Result<Extent> {
        crate::testing::planted::panic()
    }
    unsafe fn copy_strided(&self, _: Handle, _: Direction, _: CopyStep) -> Result<bool> {
        self.call("copy")
    }
    unsafe fn copy_runs(&self, _: Handle, _: Direction, _: &mut Runs) -> Result<()> {
        self.call("copy")
    }
}

type Then = Box<dyn FnOnce(Result<()>) + Send>;

/// Twice, since the threads must outlive the first panic.
fn ends_in_an_error(call: &'static str, start: impl Fn(&'static Accelerator, Then)) {
    let properties = Properties { hides_failures: true, ..Properties::default() };
    let open = move || Ok((Box::new(Panicking(call)) as _, properties));
    let accelerator = Accelerator::launch(&VENDORS[0], Device::Cuda(0), 0, open).unwrap();
    for _ in 0..2 {
        let (done, result) = mpsc::channel();
        start(accelerator, Box::new(move |outcome| done.send(outcome).unwrap()));
        let error = result.recv_timeout(Duration::from_secs(20)).expect(call).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Internal, "{call}: {error}");
        assert!(error.message().contains("planted"), "{call}: {error}");
    }
}

#[test]
fn a_panic_in_any_step_of_a_copy_is_its_error() {
    for call in ["create_stream", "copy", "has_fired", "is_idle"] {
        let pair = (SgList::contiguous(4096, 8), SgList::contiguous(8192, 8));
        // SAFETY: this runtime touches no memory.
        ends_in_an_error(call, |device, then| unsafe {
            device.dma.copy(Direction::OnDevice, vec![pair.clone()], then)
        });
    }
}

#[test]
fn a_panic_in_watching_a_callers_stream_is_the_error_of_what_waits_for_it() {
    ends_in_an_error("has_fired", |device, then| {
        // SAFETY: every device has stream 0.
        let fence = unsafe { Fence::record(device, 0) }.unwrap();
        Readiness::default().with(Some(fence)).when_ready(then);
    });
}

#[test]
fn a_panic_in_pinning_or_allocating_is_the_error_of_whoever_asked() {
    ends_in_an_error("pin", |device, then| {
        device.staging(Direction::ToHost).await_slot(|slot| then(slot.map(drop)))
    });
    ends_in_an_error("allocate", |device, then| {
        let spec = Spec { dtype: DType::U8, shape: [8][..].into(), raw: false };
        device.on_worker(move || then(Tensor::allocate_here(device, &spec).map(drop)));
    });
}
