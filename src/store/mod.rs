//! The host store: values in one arena of a node's shared memory, which outlive the peers that put them.
//!
//! `table` is its pure core, over `values` and `evictor`, and `spill` is its file. The [`Server`] runs these in a
//! node, and each peer has a [`Client`]. The store finds values by id alone: the directory maps keys to them, and
//! they are read through `transfer` like any offer.
//!
//! A value gets in by one of three ways. A small one rides in its request. On the store's machine the writer reserves
//! a slot, fills it through its own mapping, and commits it. From elsewhere it lends its view, and the server reads
//! that into a slot. The server then announces the value, and answers the writer when the directory has listed it.

mod client;
mod evictor;
mod server;
mod spill;
mod successors;
mod table;
#[cfg(test)]
mod tests;
mod values;

pub(crate) use client::{Client, ClientEvent, ClientMail, Put};
pub use client::{IfExists, PutOptions};
pub(crate) use server::{Server, Storage};
pub(crate) use spill::SpillFile;
pub(crate) use table::JobResult;
use table::{Table, TableEvent, TableJob};
