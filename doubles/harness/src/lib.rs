//! Runs Rust tests on the simulated devices. See docs/doubles.md.
//!
//! A test makes a [`Machine`] and starts its processes on it. Everything else is for those processes.

mod hooks;
mod machine;

pub use hooks::{Memory, POISON, Stream, counter, fault, read, write};
pub use machine::{Machine, folder, reports};
