//! Moves the bytes of offers between peers. It knows offers by id, looks up no key, and has no directory.
//!
//! A [`Reader`] dials a link to each owner, and a [`Server`] answers on the links that readers have dialled. A read
//! is some pieces that one op wants of one owner, and follows step 1, in which the directory names the offers:
//!
//! 2. The reader **asks**. The server has its [`OfferSource`] admit each piece. Up to [`INLINE_BYTES_MAX`] ride in
//!    the answer, and the read is done.
//! 3. Otherwise the server **grants** each piece: it describes the memory, or stands ready to send it.
//! 4. The reader **pulls**, over the link's host channel, a device channel, or through staging.
//! 5. The reader **checks**, and the server's **verdict** says which offers still stand. The check is sent after the
//!    last byte, and offer ids are never reused, so the memory of those was unchanged throughout.
//!
//! Each piece then ends in a [`ReadEvent`] for its [`ReadSink`]. One that has failed is cleared first.

mod channels;
mod connector;
mod reader;
mod server;
mod staging;

use crate::error::{Error, error};
pub(crate) use connector::Connector;
#[cfg(test)]
pub(crate) use connector::Opened;
pub(crate) use reader::{Mail as ReaderMail, Origin, Piece, PieceEnd, ReadEvent, ReadSink, Reader};
pub(crate) use server::{Admitted, Asker, LinkId, Mail as ServerMail, OfferSource, Remote, Schedule, Server};

/// A read up to this size rides in the owner's answer.
pub(crate) const INLINE_BYTES_MAX: u64 = 64 << 10;
/// Reads in flight on one link.
const LINK_READS_MAX: usize = 64;

pub(crate) enum Mail {
    Server(ServerMail),
    Reader(ReaderMail),
}

/// The refusal of a piece whose offer has ended after its grant.
pub(crate) fn revoked() -> Error {
    error!(Withdrawn, "it withdrew the offer during the read")
}

fn unasked(what: &str) -> Error {
    error!(Io, "it sent {what} that was not asked for")
}
