//! Moves the bytes of offers between peers. It knows offers by id, looks up no key, and has no directory.
//!
//! A [`Reader`] dials a link to each owner, and a [`Server`] answers on the links that readers have dialled. A read
//! is some pieces that one op wants of one owner, and follows step 1, in which the directory names the offers:
//!
//! 2. The reader **asks**. The server has its [`OfferSource`] admit each piece. A short read is **inline**: its bytes
//!    follow the answer, and it is done.
//! 3. Otherwise the server **grants** each piece: it describes the memory, or stands ready to send it.
//! 4. The reader **pulls**, over the link's host channel, a device channel, or through staging.
//! 5. The reader **checks**, and the server's **verdict** says which offers still stand. The check is sent after the
//!    last byte, and offer ids are never reused, so the memory of those was unchanged throughout.
//!
//! On one machine the owner's offer table stands in for the messages: a **claim** on its entries for steps 2 and 3, and a
//! second look at them for step 5. On `rdma` a **permit** from an earlier read does, with a look at its word before and after.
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
pub(crate) use reader::{
    Claimed, Mail as ReaderMail, Origin, Piece, PieceEnd, ReadEvent, ReadSink, Reader, pieces_in_read,
};
pub(crate) use server::{
    Admitted, Asker, LinkId, Mail as ServerMail, OfferSource, Permitted, Remote, Schedule, Server,
    SourceAnswer,
};

/// Reads that a reader has asked for on one link. As many again may be implied.
const LINK_READS_MAX: usize = 64;
/// One op has few reads in flight on a link, so that the next op does not wait for it.
pub(crate) const OP_READS_MAX: usize = 4;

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
