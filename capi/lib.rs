//! Links the entry points of the library's `ffi` module as `libtensorwire`.
//!
//! It is a crate of its own because Cargo gives no link-time optimisation to one that is also a Rust library.

extern crate library;
