//! The C ABI: argument checks and handles around the Rust API, and no logic of its own.
//!
//! cbindgen turns the `pub` items of these modules into `include/tensorwire.h`, in the order of the
//! modules below, so their comments address C callers. The rules that all functions share open the
//! header (see `cbindgen.toml`); they are the safety contract of every `unsafe` function here, and
//! what `SAFETY` comments mean by "the header's rules".
#![allow(non_camel_case_types, clippy::missing_safety_doc)]

// The blank lines keep rustfmt from sorting the header.
mod status;

mod handle;
mod node;
mod peer;
mod transport;

mod device;
mod dlpack;
mod tensor;
mod wrap;

mod view;

mod offer;

mod fetch;
mod store;

mod group;

mod exchange;

mod lookup;
mod op;
mod receipt;
mod reservation;

mod insight;

mod queue;

mod pool;

mod log;

mod args;
mod guard;
/// cbindgen:ignore
mod python;
