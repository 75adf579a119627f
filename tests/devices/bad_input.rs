//! Each wrong use of a device is a typed error that says what is wrong.

use tensorwire::{Pool, Result};

use crate::fixture::*;

fn view_at(device: Device, address: usize, len_bytes: usize) -> Result<View> {
    // SAFETY: no test reads or writes such a view.
    unsafe { View::from_device(device, address as u64, DType::U8, &[len_bytes as u64], None, true, None) }
}

#[track_caller]
fn assert_unusable(site: &Site, device: Device, reason: &str) {
    let (kind, mentions) = (ErrorKind::Unsupported, [&device.to_string(), reason]);
    assert_fails(Peer::connect(&site.options().device(device.to_string())), kind, &mentions);
    assert_fails(Tensor::empty_on(device, DType::U8, &[1]), kind, &mentions);
    assert_fails(Pool::on(device, 64), kind, &mentions);
    assert_fails(view_at(device, 4096, 1), kind, &mentions);
    assert_fails(site.peer().get(["w"], &waiting().device(device)), kind, &mentions);
}

#[test]
fn a_missing_library_is_named() {
    type Body = fn(&Site);
    let bodies: [(Device, [&str; 2], Body); 2] = [
        (Device::Cuda(0), ["libcuda.so", "libcuda.so.1"], |site| {
            assert_unusable(site, Device::Cuda(0), "libcuda.so.1")
        }),
        (Device::Npu(0), ["libascendcl.so", "libacl_rt.so"], |site| {
            assert_unusable(site, Device::Npu(0), "libascendcl.so")
        }),
    ];
    for (device, libraries, body) in bodies {
        // Empty files hide a runtime that this machine has: the loader stops at the first file of a name.
        let hiding = tempfile::tempdir().unwrap();
        if device.count().is_ok() {
            for library in libraries {
                std::fs::write(hiding.path().join(library), "").unwrap();
            }
        }
        let mut search = hiding.path().as_os_str().to_owned();
        if let Some(rest) = std::env::var_os("LD_LIBRARY_PATH") {
            search.extend([":".as_ref(), rest.as_os_str()]);
        }
        configured(&[Path::Readv], &|command| _ = command.env("LD_LIBRARY_PATH", &search), body);
    }
}

#[test]
fn too_old_a_driver_is_named_with_both_versions() {
    on_machine(&Machine::new().set("DOUBLES_CUDA_VERSION", "11080"), "cuda", &[Path::Readv], |site| {
        assert_unusable(site, device(0), "version 11.8, and 12.0");
        assert_fails(Transport::CudaIpc.probe(), ErrorKind::Unsupported, &["cuda_ipc", "11.8"]);
    });
}

#[test]
fn a_device_that_is_not_there_is_named_with_the_count() {
    on_each_vendor(&[Path::Readv], |site| assert_unusable(site, device(8), "sees 8 devices"));
    for vendor in ["cuda", "npu"] {
        on_machine(&Machine::new().set("DOUBLES_DEVICES", "0"), vendor, &[Path::Readv], |site| {
            assert_unusable(site, device(0), "");
        });
    }
}

#[test]
fn an_address_of_another_kind_of_memory_is_refused() {
    for (machine, vendor) in
        [(Machine::new(), "cuda"), (Machine::new(), "npu"), (Machine::new().old(), "npu")]
    {
        on_machine(&machine, vendor, &[Path::Readv], |site| {
            let [host, memory] = [Device::Cpu, device(1)].map(|place| Memory::target(site, place, LARGE));
            let kind = ErrorKind::InvalidArgument;
            assert_fails(
                view_at(device(0), host.address(), LARGE),
                kind,
                &["host memory", &device(0).to_string()],
            );
            assert_fails(view_at(Device::Cpu, memory.address(), LARGE), kind, &["not host memory", "device"]);
            assert_fails(View::concat(&[host.view(), memory.view()]), kind, &["cpu", &device(1).to_string()]);
            assert_eq!(Device::of(host.address() as u64), Device::Cpu);
        });
    }
}

#[test]
fn an_address_of_another_device_or_past_its_allocation_is_refused() {
    on_each_vendor(&[Path::Readv], |site| {
        let (memory, kind) = (Memory::target(site, device(1), MIB), ErrorKind::InvalidArgument);
        let address = memory.address();
        assert_eq!(Device::of(address as u64 + 5), device(1));
        assert_fails(view_at(device(0), address, MIB), kind, &[&format!("it is memory of {}", device(1))]);
        assert_fails(view_at(device(1), address + 1, MIB), kind, &["1 bytes past the end"]);
        drop(memory);
        assert_fails(view_at(device(1), address, MIB), kind, &["freed"]);
    });
}

#[test]
fn an_impossible_allocation_is_out_of_memory_and_the_device_stays_usable() {
    on_each_vendor(&[Path::Readv], |_| {
        let mentions = ["1099511627776 bytes", &device(0).to_string()];
        assert_fails(
            promptly(|| Tensor::empty_on(device(0), DType::U8, &[1 << 40])),
            ErrorKind::OutOfMemory,
            &mentions,
        );
        assert_fails(Pool::on(device(0), 1 << 40), ErrorKind::OutOfMemory, &mentions);
        assert_eq!(Tensor::empty_on(device(0), DType::F32, &[0, 3]).unwrap().view().to_vec(), []);
    });
}

#[test]
fn staging_that_cannot_be_pinned_fails_the_key_and_is_tried_again() {
    on_each_vendor(&[Path::Readv], |site| {
        let peer = site.peer();
        for (key, from, to) in [("out", device(0), Device::Cpu), ("in", Device::Cpu, device(0))] {
            peer.publish([(key, Memory::source(site, from, key, LARGE).view())], &version(0)).unwrap();
            ["cuMemHostRegister_v2|cuMemHostAlloc=2", "aclrtMallocHost=207001"].into_iter().for_each(fault);
            let failed = peer.fetch([(key, Memory::target(site, to, LARGE).view())], &waiting());
            assert_fails(failed, ErrorKind::OutOfMemory, &["cannot pin staging memory"]);
            fault("");
            fault("cuMemHostRegister_v2=801");
            read(site, &peer, to, key, LARGE);
        }
    });
}

#[test]
fn a_number_that_is_no_stream_and_a_stream_for_two_devices_are_refused() {
    on_each_vendor(&[Path::Readv], |site| {
        let mut views = [0, 1].map(|ordinal| Memory::target(site, device(ordinal), SMALL).view());
        let (handle, kind) = (stream_on(device(0)).handle() as u64, ErrorKind::InvalidArgument);
        // SAFETY: neither stream reaches a runtime that does not have it.
        unsafe {
            assert_fails(views[0].after(Some(7)), kind, &["7 is not a stream"]);
            assert_fails(View::after_all(&mut views, Some(handle)), kind, &["one device"]);
        }
    });
}
