//! What `publish` and `fetch` agree on: the file formats, and how a checkpoint maps onto keys.

pub mod dtype;
pub mod header;
pub mod manifest;
