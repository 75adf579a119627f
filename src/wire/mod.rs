//! The bytes on a connection: the handshake, then frames that each hold one message.
//!
//! Pure: it imports no module that has state.

mod budget;
pub(crate) mod device;
pub(crate) mod direct;
pub(crate) mod directory;
pub(crate) mod frame;
pub(crate) mod group;
pub(crate) mod handshake;
pub(crate) mod message;
pub(crate) mod permit;
pub(crate) mod regions;
pub(crate) mod store;
pub(crate) mod transport;

pub use handshake::PROTOCOL_VERSION;
