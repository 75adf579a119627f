//! What a server asks of whoever has the offers: a peer, or the store.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::error::{Error, Result};
use crate::id::{Key, OfferId, PeerId, ReadId};
use crate::memory::View;
use crate::memory::device::{Readiness, UseGuard};
use crate::progress::Traffic;
use crate::transport::Words;
use crate::wire::direct::DirectAnswer;
use crate::wire::directory::{Consumer, Found};
use crate::wire::message::{Ask, OfferName, ToOwner, Transport};
use crate::wire::permit::WordValue;

/// A link from a reader. It is never reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct LinkId(pub(super) u64);

/// The other end of a link.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Remote {
    pub link: LinkId,
    pub reader: PeerId,
    pub transport: Transport,
}

/// One read, and whom it is for.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Asker {
    pub link: LinkId,
    pub read: ReadId,
    pub consumer: Consumer,
    /// It would not have asked for what it had found in the offer table.
    pub shares_memory: bool,
}

/// When an ask is to be answered.
pub(crate) enum Schedule {
    Now,
    /// Once the work on the offers' streams has ended.
    After(Readiness),
    /// When other readers are done, or after a tick, so that a frozen one holds up nobody for long.
    InTurn,
    /// When the source calls [`Server::resume`](super::Server::resume).
    Later,
}

/// An offer that a reader may read.
pub(crate) struct Admitted {
    pub view: View,
    /// For device memory: the offer is not seen to end while a clone lives.
    pub guard: Option<Arc<UseGuard>>,
}

/// An offer that readers may read again with no message, while it is the answer for its key.
pub(crate) struct Permitted {
    pub key: Key,
    pub found: Found,
    pub view: View,
    pub word: WordValue,
}

/// What a source has to say to a reader that has named it.
pub(crate) struct SourceAnswer {
    pub link: LinkId,
    pub answer: DirectAnswer,
    /// The server answers this too, if the link has room.
    pub implied: Option<Ask>,
}

pub(crate) trait OfferSource {
    /// It may take pieces out of the ask and add their positions, ascending, to `postponed`. The reader asks for
    /// those again.
    fn schedule(&mut self, asker: Asker, ask: &mut Ask, postponed: &mut Vec<u32>) -> Schedule;

    /// An ask that had to wait has been answered, or will not be.
    fn end_wait(&mut self, _link: LinkId, _read: ReadId) {}

    /// The memory of each offer, or why it is refused. It stays readable for this turn.
    fn admit(
        &mut self,
        asker: Asker,
        offers: impl Iterator<Item = OfferId>,
    ) -> impl Iterator<Item = Result<Admitted>>;

    /// An admitted offer stays readable until [`Self::end_grants`], or until [`Self::take_revoked`] has named it.
    fn begin_grant(&mut self, offer: OfferId, consumer: Consumer);

    /// All of a piece has been copied, and is good if its offer still stands.
    fn check(&mut self, asker: Asker, offer: OfferId, traffic: Traffic) -> Result<()>;

    /// Whether an offer that a reader has claimed still stands, though it may grant no more.
    fn vouches_for(&self, offer: OfferId) -> bool;

    /// The readers for which the offer table has held these offers are done.
    fn end_holds(&mut self, offers: &[OfferId]);

    /// Admits an offer for a permit, if it is one for that. The word changes as soon as the permit is out of date.
    fn permit(&mut self, _offer: OfferId, _words: &Words) -> Option<Permitted> {
        None
    }

    /// The offers whose words have changed.
    fn take_recalled(&mut self) -> Vec<OfferId> {
        Vec::new()
    }

    /// Each is acted on before the next is asked for, since it may use up a `send`.
    fn poll_answer(&mut self) -> Option<SourceAnswer> {
        None
    }

    /// True if asks that wait for their turn may now have it.
    fn end_grants(&mut self, offers: &[OfferId], consumer: Consumer) -> bool;

    /// The offers that have ended under a grant, each with its refusal. Their memory goes after this turn.
    fn take_revoked(&mut self) -> FxHashMap<OfferId, Error> {
        FxHashMap::default()
    }

    /// Whether the reader of a link, which has these grants, holds something up, and so must not stay silent.
    fn waits_for(&mut self, link: LinkId, granted: impl Iterator<Item = OfferId>) -> bool;

    /// The offer for a speculative read. Reading it must have no effect, since the reader may not use the bytes.
    fn find(&self, _name: &OfferName) -> Option<OfferId> {
        None
    }

    /// A message that is no step of a read. An error closes the link.
    fn handle_message(&mut self, from: Remote, message: ToOwner) -> Result<()>;

    /// The link has closed, and its grants and waits have ended. True if its reader still owed an answer.
    fn handle_lost(&mut self, from: Remote, cause: &Error) -> bool;
}
