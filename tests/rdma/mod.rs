//! `rdma` on Soft-RoCE. These tests need the guest of `ci/rxe-vm`, and run one at a time, since they cut its rails.

/// Declares scenarios on the `rdma` path that run only when asked for. Those after `full:` are left to
/// `make test-rdma-full`, since the guest is slow.
macro_rules! guest_tests {
    ($($name:ident,)* $(; full: $($rest:ident,)*)?) => {
        guest_tests!(@guest, "needs Soft-RoCE: run `make test-rdma`", $($name)*);
        $(guest_tests!(@guest_full, "needs Soft-RoCE: run `make test-rdma-full`", $($rest)*);)?
    };
    (@$module:ident, $reason:literal, $($name:ident)*) => {
        mod $module {
            $(#[test]
            #[ignore = $reason]
            fn $name() {
                crate::harness::on_paths(&[crate::harness::Path::Rdma], super::$name);
            })*
        }
    };
}

mod fabric;
mod faults;
mod gpudirect;
mod permits;
mod refusals;
mod registration;
mod shim;
mod transfers;
