//! One simulated machine of GPUs and NPUs, behind the ABI of CUDA, NCCL, ACL and HCCL. For tests only.
//!
//! It takes the least forgiving behaviour that a vendor allows, and aborts the process on misuse.
//! `api` holds each vendor's entry points, named `sim_*`; `../link.sh` gives them their real names
//! and sonames. Everything else is common to the vendors. See docs/doubles.md.

#[macro_use]
mod report;

mod api;
mod call;
mod comm;
mod deadlock;
mod device;
mod engine;
mod exchange;
mod faults;
mod memory;
mod reduce;
mod settings;
mod shared;
mod sim;
mod step;
mod stream;
