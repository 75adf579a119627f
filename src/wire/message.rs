//! What opens a connection, and what readers and owners say on a link. Variants are only appended.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::device::{Chunk, TargetDevice};
use super::direct::{DirectAnswer, DirectRequest};
use super::directory::Contact;
use super::permit::{Permit, WordArray};
use super::regions::Table;
use super::store::{FromStore, ToStore};
pub use super::transport::Transport;
use crate::error::{Error, Result};
use crate::id::{Key, MemberId, NodeId, OfferId, OpId, PeerId, ReadId, SegmentId};
use crate::layout::{Selection, SgList};

/// The dialler's first message.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Greeting {
    /// Answered with `Result<Welcome>`; the peer then sends its `Contact`.
    Node,
    /// Answered with `Result<()>`; the transport then opens its channel.
    Owner { reader: PeerId, owner: PeerId, transport: Transport },
    /// One more socket for the channel that gave out this ticket.
    Lane { ticket: u64 },
    /// From the rank `rank`, for the group member with this id. Answered with `Result<()>`.
    Rank { member: MemberId, rank: u32 },
    /// From the queue of one of `peer`'s devices to one of the acceptor's. Answered with `Result<()>`.
    Device { peer: PeerId, from: u64, to: u64 },
    /// From a leader that goes on without this peer. Answered with `Result<()>`, once the peer knows.
    Dismissal { to: PeerId },
}

/// A node's first message to a peer.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Welcome {
    pub node: NodeId,
    pub lease: Duration,
    /// The node listens on every interface, so peers of other machines are to be expected.
    pub everywhere: bool,
    pub store: Option<Contact>,
    /// From a joined node: where to go instead of sending a `Contact`.
    pub leader: Option<std::net::SocketAddr>,
    /// The term of that leader or of this node, if the leader is elected; else 0.
    pub term: u64,
    /// The nodes elect their leader, and this one knows of none.
    pub vacant: bool,
}

/// Pieces that one fetch wants of one owner.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Ask {
    pub read: ReadId,
    pub op: OpId,
    pub readers: u32,
    /// The bytes may follow the `Verdict`, with no grant and no check.
    pub inline: bool,
    pub len_bytes: u64,
    /// Whether the reader can read memory that it has not mapped: with `process_vm_readv`, or with a NIC.
    pub reaches_unmapped: bool,
    /// `None` for host memory.
    pub target_device: Option<Box<TargetDevice>>,
    pub pieces: Vec<(OfferId, Selection)>,
}

/// From the reader, which has dialled the link.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToOwner {
    /// Answered by `Granted`, or by a `Verdict` with the bytes.
    Ask(Ask),
    /// The last byte has landed, except for the `failed` pieces: do the grants still stand?
    Check {
        read: ReadId,
        failed: Vec<u32>,
        /// The bytes came over `tcp`, and not over the link's own transport.
        fallback: bool,
    },
    /// The reader has given up a read, and wants no verdict.
    Abandon {
        read: ReadId,
    },
    /// The key to which these sends belong has ended.
    Report {
        op: OpId,
        offers: Vec<OfferId>,
        result: Result<()>,
    },
    /// Asks for a sign of life.
    Ping,
    /// Answers a `Ping`.
    Pong,
    /// For the owner's store.
    Store(ToStore),
    /// The host channel has let go of a chunk.
    Taken {
        chunk: ReadId,
    },
    /// From one end of a device channel to the other.
    Device {
        transport: Transport,
        message: Vec<u8>,
    },
    /// Answered by `SpeculativeAnswer`: the newest small offer of this key and size, or that of this version.
    SpeculativeRead {
        name: OfferName,
        len_bytes: u64,
    },
    /// In place of `Check`, for a claimed read whose entries or words have changed meanwhile: do these offers stand?
    Vouch {
        read: ReadId,
        offers: Vec<OfferId>,
    },
    /// The reader has unset hazards for which the owner may be holding offers.
    Released,
    Direct(DirectRequest),
    /// Answers a `Recall`, for the offers that the reader is not reading any more.
    Returned {
        offers: Vec<OfferId>,
    },
}

/// A key's offer of this version, or else of its highest.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct OfferName {
    pub key: Key,
    pub version: Option<u64>,
}

/// All the bytes of an offer.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct OfferBytes {
    pub offer: OfferId,
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
}

/// Where a one-sided reader finds a piece.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Exposure {
    /// Owner's addresses in segments that the reader has been sent.
    Mapped(SgList),
    /// Owner's addresses anywhere.
    Unmapped(SgList),
    /// Owner's addresses, in the host or a device, that its NICs reach.
    Registered(SgList, Table),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Grant {
    Refused(Error),
    Exposed(Box<Exposure>),
    /// The owner sends it when the channel pulls.
    Served,
    /// It comes in chunks.
    Staged,
    /// A device channel has it.
    Device {
        transport: Transport,
        #[serde(with = "serde_bytes")]
        locator: Vec<u8>,
    },
}

/// From the owner's end of a channel to the reader's.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ControlMessage {
    /// Comes with the segment's descriptor.
    Segment { id: SegmentId, address: u64, len_bytes: u64 },
    /// The owner has freed the segment, and the reader is to unmap it.
    Freed { id: SegmentId },
}

/// From the owner, which has accepted the link.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToReader {
    /// One grant for each piece of an `Ask`.
    Granted {
        read: ReadId,
        grants: Vec<Grant>,
    },
    /// Ends a read. The payload that follows is the pieces of an inline one that were not refused.
    Verdict {
        read: ReadId,
        refused: Vec<(u32, Error)>,
        payload_bytes: u64,
    },
    /// Ends a read early, since none of its grants stands.
    Revoked {
        read: ReadId,
        refused: Vec<(u32, Error)>,
    },
    /// For the end of the host channel.
    Control(ControlMessage),
    /// Asks for a sign of life.
    Ping,
    /// Answers a `Ping`.
    Pong,
    /// Takes these pieces, ascending, out of a read that has not been answered. They are to be asked for again.
    Postponed {
        read: ReadId,
        pieces: Vec<u32>,
    },
    /// From the owner's store.
    Store(FromStore),
    /// The next part of the staged pieces is ready to be pulled.
    Chunk(Chunk),
    /// From one end of a device channel to the other.
    Device {
        transport: Transport,
        message: Vec<u8>,
    },
    /// `None` if the owner has no such offer to give.
    SpeculativeAnswer(Option<OfferBytes>),
    Direct(DirectAnswer),
    /// For offers that the reader has asked for.
    Permits {
        words: WordArray,
        permits: Vec<Permit>,
    },
    /// The words of these offers' permits have changed.
    Recall {
        offers: Vec<OfferId>,
    },
}
