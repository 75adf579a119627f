//! The bytes on a connection: the handshake, then frames that each hold one message.
//!
//! Pure. The directory's own messages are in `directory`.

mod budget;
pub(crate) mod device;
pub(crate) mod frame;
pub(crate) mod group;
pub(crate) mod handshake;
pub(crate) mod message;
pub(crate) mod regions;
pub(crate) mod store;

pub use handshake::PROTOCOL_VERSION;
