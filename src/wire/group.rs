//! What two ranks of a group say to each other. Variants are only appended.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::device::QueueAddress;
use super::message::Transport;
use crate::error::{Error, Result, error};
use crate::id::{OfferId, OpId};
use crate::layout::{DType, SgList};

/// How a reduction combines two elements. Integers wrap, and `Min` and `Max` pass a NaN on.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ReduceOp {
    /// `a + b`.
    #[default]
    Sum,
    /// `a * b`.
    Product,
    /// The smaller.
    Min,
    /// The larger.
    Max,
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sum => "sum",
            Self::Product => "product",
            Self::Min => "min",
            Self::Max => "max",
        })
    }
}

impl FromStr for ReduceOp {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found =
            [Self::Sum, Self::Product, Self::Min, Self::Max].into_iter().find(|op| op.to_string() == name);
        found.ok_or_else(|| error!(InvalidArgument, "op is {name:?}; expected sum, product, min or max"))
    }
}

/// What both sides of a message must agree on.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Signature {
    /// `None` for raw bytes, which match any.
    pub dtype: Option<DType>,
    pub len_bytes: u64,
}

impl Signature {
    pub fn matches(self, other: Self) -> bool {
        self.len_bytes == other.len_bytes && self.dtype.zip(other.dtype).is_none_or(|(a, b)| a == b)
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.dtype {
            Some(dtype) => write!(f, "{} elements of {dtype}", self.len_bytes / dtype.size_bytes()),
            None => write!(f, "{} raw bytes", self.len_bytes),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum CollectiveKind {
    Barrier,
    Broadcast {
        root: u32,
    },
    AllReduce(ReduceOp),
    AllGather,
    ReduceScatter(ReduceOp),
    AllToAll,
    /// The collective's arguments were wrong. It takes its turn all the same, so that the others do not wait for it.
    Refused,
}

impl CollectiveKind {
    pub fn verb(self) -> &'static str {
        match self {
            Self::Barrier => "barrier",
            Self::Broadcast { .. } => "broadcast",
            Self::AllReduce(_) => "all_reduce",
            Self::AllGather => "all_gather",
            Self::ReduceScatter(_) => "reduce_scatter",
            Self::AllToAll => "all_to_all",
            Self::Refused => "refused collective",
        }
    }
}

impl fmt::Display for CollectiveKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Broadcast { root } => write!(f, "broadcast from root {root}"),
            Self::AllReduce(op) | Self::ReduceScatter(op) => write!(f, "{} ({op})", self.verb()),
            Self::Refused => f.write_str("a collective with arguments that it refused"),
            _ => f.write_str(self.verb()),
        }
    }
}

/// The collective that a rank is about to run.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Proposal {
    pub kind: CollectiveKind,
    /// For an `all_to_all`, what it sends to the rank that is told.
    pub signature: Signature,
    /// For an `all_to_all`, a hash of its splits. Those of all ranks add up to 0 if they agree.
    pub balance: u64,
    pub vendor: Option<VendorQueue>,
}

/// Says that a rank can leave this reduction to its vendor's library.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct VendorQueue {
    pub transport: Transport,
    pub queue: QueueAddress,
    /// The communicator that the rank has for the group.
    pub open: Option<u64>,
    /// An id for the next communicator, of which rank 0's is used.
    pub next: u64,
}

/// A word in a rank's own memory, which it changes before it cancels a rendezvous send.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct GenerationWord {
    pub address: u64,
    pub value: u64,
}

/// How the bytes of a send get to its receiver.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Protocol {
    /// They come with its announcement.
    Eager,
    /// The receiver reads these addresses of the sender, which are good while its generation word has this value.
    RendezvousRead { sg_list: Box<SgList>, generation: u64 },
    /// The receiver's peer reads this offer, which the sender's has lent.
    RendezvousOffer(OfferId),
}

/// Sends are named by their sender's id, which also gives their order.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Message {
    /// Announces a send.
    Send { tag: u64, send: OpId, signature: Signature, protocol: Protocol },
    /// The receiver cannot read the announced addresses. Answered by `Lent`, unless the send has been cancelled.
    Lend { send: OpId },
    /// The receiver's peer is to read the send from this offer.
    Lent { send: OpId, offer: OfferId },
    /// Ends a rendezvous send.
    Received { send: OpId, result: Result<Vec<Transport>> },
    /// The sender has cancelled a rendezvous send.
    Cancelled { tag: u64, send: OpId },
    /// Eager sends of this cost have been received.
    Credit(u64),
    /// Every rank tells every rank before each collective.
    Propose(Proposal),
    /// The collective with this number fails, and so do all after it.
    Broken { from: u64, error: Error },
    /// Asks for a sign of life.
    Ping,
    /// Answers a `Ping`.
    Pong,
    /// The rank has closed the group.
    Goodbye,
}

/// What travels on the socket.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Frame {
    Message(Message, #[serde(with = "serde_bytes")] Vec<u8>),
    /// Look at the ring.
    Wake,
    /// Empty the ring, and answer with `Wake`.
    Full,
}
