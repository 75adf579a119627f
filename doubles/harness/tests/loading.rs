//! The tables of `sys/` find the doubles through their real loaders, and say why when they cannot.

use std::process::Command;

use doubles::{Machine, Memory, Stream};
use hccl_sys::*;
use nccl_sys::*;

/// Runs the calling test again in a process on the machine, where `body` runs.
fn on(machine: fn() -> Machine, body: fn()) {
    if std::env::var_os("DOUBLES_LOG").is_some() {
        return body();
    }
    let (machine, mut command) = (machine(), Command::new("/proc/self/exe"));
    machine.configure(command.args(["--exact", std::thread::current().name().unwrap()]));
    let output = command.output().unwrap();
    machine.assert_clean();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && printed.contains("1 passed"), "{}\n{printed}", output.status);
}

#[test]
fn the_tables_load_with_every_optional_function() {
    on(Machine::new, || {
        let (nccl, hccl, acl) =
            (Nccl::load(None).unwrap(), Hccl::load(None).unwrap(), Acl::load(None).unwrap());
        assert_eq!(nccl.version(), "2.28.9");
        assert_eq!(nccl.describe(ncclInvalidUsage), "ncclInvalidUsage (5): invalid usage");
        assert_eq!(hccl.describe(HcclResult(99)), "HcclResult 99: simulated error");
        assert_eq!(acl.describe(ACL_ERROR_RT_CONTEXT_NULL), "ACL_ERROR_RT_CONTEXT_NULL (107002)");
        assert!(!format!("{hccl:?}{acl:?}").contains("None"));
    });
}

#[test]
fn old_libraries_load_without_their_optional_functions() {
    on(
        || Machine::new().old(),
        || {
            let (hccl, acl) = (Hccl::load(None).unwrap(), Acl::load(None).unwrap());
            assert!(!format!("{hccl:?}{acl:?}").contains("Some"));
            assert_eq!(hccl.describe(HCCL_E_AGAIN), "HCCL_E_AGAIN (20)");
        },
    );
}

#[test]
fn an_nccl_that_is_too_old_is_refused_by_its_version() {
    on(
        || Machine::new().set("DOUBLES_NCCL_VERSION", "2708"),
        || {
            let error = Nccl::load(None).unwrap_err().to_string();
            assert_eq!(error, "libnccl.so.2 is version 2.7.8, and 2.18.0 or later is needed");
        },
    );
}

#[test]
fn a_wrong_library_is_refused_by_a_symbol_and_does_not_spoil_the_next_try() {
    on(Machine::new, || {
        let error = Hccl::load(Some("libascendcl.so".as_ref())).unwrap_err().to_string();
        assert!(error.starts_with("libascendcl.so has no symbol HcclGetRootInfo"), "{error}");
        Hccl::load(None).unwrap();
    });
}

#[test]
fn a_tests_kernel_writes_only_once_its_stream_is_released() {
    on(Machine::new, || {
        let (memory, stream) = (Memory::new("npu:7", 3), Stream::new("npu:7"));
        memory.write(0, &[1]);
        stream.hold();
        stream.write(memory.address() + 1, &[2, 3]);
        assert_eq!(memory.read(), [1, doubles::POISON, doubles::POISON]);
        stream.release();
        stream.synchronize();
        assert_eq!(memory.read(), [1, 2, 3]);
    });
}
