//! What `publish` and `fetch` agree on: the file formats, and how a checkpoint maps onto keys.

pub mod dtype;
#[cfg(test)]
mod fuzz;
pub mod header;
pub mod manifest;
pub mod naming;
pub mod prefix;
