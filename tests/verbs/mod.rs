//! What each verb and view means when nothing goes wrong but the caller.

mod bad_input;
mod connecting;
mod direct;
mod directory;
mod fetch;
mod layouts;
mod ops;
mod removal;
mod replicas;
mod scale;
mod send;
pub mod shards;
mod versions;
mod views;
