//! `rdma` on Soft-RoCE. These tests need the guest of `ci/rxe-vm`, and run one at a time, since they cut its rails.

/// Declares scenarios on the `rdma` path that run only when asked for.
macro_rules! guest_tests {
    ($($name:ident),* $(,)?) => {
        mod guest {
            $(#[test]
            #[ignore = "needs Soft-RoCE: run `make test-rdma`"]
            fn $name() {
                crate::harness::on_paths(&[crate::harness::Path::Rdma], super::$name);
            })*
        }
    };
}

mod fabric;
mod faults;
mod gpudirect;
mod refusals;
mod registration;
mod shim;
mod transfers;
