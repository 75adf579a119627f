//! Tests of device memory through the public API, in real processes on the simulated devices.
//!
//! `make test-devices` runs them; a plain `cargo test` leaves them out.

mod bad_input;
mod closing;
mod faults;
mod fixture;
#[allow(dead_code, unused_imports, reason = "these tests need only part of it")]
#[path = "../harness/mod.rs"]
mod harness;
mod ipc;
mod ordered;
mod runtime_faults;
mod staging;
mod streams;
