//! Tests of the public API as a program sees it, with real processes and real signals.
//!
//! They share one binary so that it is linked once. `cargo test --test black_box promises::` runs
//! a part; the tests marked `ignore` use full sizes and need about 10 GiB of memory.

mod cluster;
mod compatibility;
mod faults;
mod groups;
mod harness;
mod operations;
mod promises;
mod rdma;
mod soak;
mod store;
mod verbs;
