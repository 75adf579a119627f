//! The ranks of a group as one of them sees them, itself included: their pipes, and which are lost.

use std::ops::Range;
use std::time::Duration;

use smallvec::SmallVec;

use crate::error::{Error, Result, error};
use crate::group::call::GroupRank;
use crate::group::generation::OwnGeneration;
use crate::group::pipe::Pipe;
use crate::memory::View;
use crate::progress::Silence;
use crate::transport::Process;
use crate::wire::directory::Contact;
use crate::wire::group::Message;
use crate::wire::message::Transport;

/// This rank's end of its connection to a rank.
pub(in crate::group) struct Endpoint {
    /// The pipe to the rank, or why the rank is lost.
    pub pipe: Result<Pipe>,
    /// What the bytes that the group moves by itself are counted under.
    pub transport: Transport,
    /// On one machine: this rank's generation word, and the other's process with the address of its word.
    pub generation: Option<OwnGeneration>,
    pub process: Option<(Process, u64)>,
    /// Sends to the rank and recvs from it that have not ended.
    pub open: usize,
    pub silence: Silence,
}

impl Endpoint {
    pub fn new(pipe: Pipe, generation: Option<OwnGeneration>) -> Self {
        let transport = if pipe.is_socket() { Transport::Tcp } else { Transport::Shm };
        Self { pipe: Ok(pipe), transport, generation, process: None, open: 0, silence: Silence::default() }
    }

    /// Whether its messages show only in a socket.
    pub fn is_socket(&self) -> bool {
        !self.transport.shares_memory()
    }
}

pub(in crate::group) struct Partners {
    me: GroupRank,
    contacts: Vec<Contact>,
    by_rank: Vec<Endpoint>,
    /// Ranks with something to write at the end of this turn.
    unflushed: SmallVec<[u32; 8]>,
    /// Whether the other ranks have been asked to wake this one.
    wants_waking: bool,
}

impl std::ops::Index<u32> for Partners {
    type Output = Endpoint;

    fn index(&self, rank: u32) -> &Endpoint {
        &self.by_rank[rank as usize]
    }
}

impl std::ops::IndexMut<u32> for Partners {
    fn index_mut(&mut self, rank: u32) -> &mut Endpoint {
        &mut self.by_rank[rank as usize]
    }
}

impl Partners {
    pub fn new(me: GroupRank, contacts: Vec<Contact>, by_rank: Vec<Endpoint>) -> Self {
        Self { me, contacts, by_rank, unflushed: SmallVec::new(), wants_waking: false }
    }

    pub fn contact(&self, rank: u32) -> &Contact {
        &self.contacts[rank as usize]
    }

    pub fn own_rank(&self) -> u32 {
        self.me.rank
    }

    pub fn ranks(&self) -> Range<u32> {
        0..self.me.size
    }

    pub fn others(&self) -> impl Iterator<Item = u32> + use<> {
        let own = self.me.rank;
        self.ranks().filter(move |&rank| rank != own)
    }

    pub fn has_message(&self, rank: u32) -> bool {
        self[rank].pipe.as_ref().is_ok_and(Pipe::has_message)
    }

    /// Why the rank is lost, if it is.
    pub fn loss_of(&self, rank: u32) -> Option<Error> {
        self[rank].pipe.as_ref().err().cloned()
    }

    /// Sends a message, unless the rank is lost. True if it needs no flush to get there.
    pub fn tell_with(&mut self, rank: u32, message: Message, eager: Option<&View>) -> bool {
        self.flush_later(rank);
        self[rank].pipe.as_mut().is_ok_and(|pipe| pipe.send(message, eager))
    }

    pub fn tell(&mut self, rank: u32, message: Message) {
        self.tell_with(rank, message, None);
    }

    pub fn flush_later(&mut self, rank: u32) {
        if self.unflushed.last() != Some(&rank) {
            self.unflushed.push(rank);
        }
    }

    pub fn pop_unflushed(&mut self) -> Option<u32> {
        self.unflushed.pop()
    }

    /// Sets whether a message in a ring wakes the poller. Returns a rank whose message would not.
    pub fn want_waking(&mut self, wanted: bool) -> Option<u32> {
        if std::mem::replace(&mut self.wants_waking, wanted) | wanted {
            let pipes = self.by_rank.iter().flat_map(|endpoint| &endpoint.pipe);
            pipes.for_each(|pipe| pipe.want_waking(wanted));
        }
        let mut watched = if wanted { self.ranks() } else { self.me.rank..self.me.rank + 1 };
        watched.find(|&rank| self.has_message(rank))
    }

    /// Pings a rank that is waited for; one that is merely late answers from its own thread. Fails if it
    /// has been silent for `limit`.
    pub fn tick(&mut self, rank: u32, owes_proposal: bool, period: Duration, limit: Duration) -> Result<()> {
        let endpoint = &mut self[rank];
        if endpoint.open == 0 && !owes_proposal {
            endpoint.silence.reset();
        } else if endpoint.silence.outlasts(period, limit) {
            return Err(error!(PeerLost, "it has been silent for {limit:?}"));
        } else {
            self.tell(rank, Message::Ping);
        }
        Ok(())
    }

    /// Drops a rank's pipe. Returns the error for the sends and recvs that wait for it, if there are any.
    pub fn lose(&mut self, rank: u32, cause: &Error) -> Option<Error> {
        let (peer, endpoint) = (self.contact(rank).peer, &mut self[rank]);
        endpoint.pipe.as_ref().ok()?;
        let error = error!(PeerLost, "rank {rank} (peer {peer}) is lost: {cause}");
        (endpoint.pipe, endpoint.generation) = (Err(error.clone()), None);
        if endpoint.open == 0 {
            return None;
        }
        tracing::warn!(%peer, rank, %cause, "lost a rank");
        Some(error)
    }

    /// Says goodbye, and gives up the pipes. Every rank is then lost for this reason.
    pub fn close(&mut self, reason: &Error) -> Vec<Pipe> {
        self.others().for_each(|rank| self.tell(rank, Message::Goodbye));
        let take_pipe = |endpoint: &mut Endpoint| {
            endpoint.generation = None;
            std::mem::replace(&mut endpoint.pipe, Err(reason.clone()))
        };
        self.by_rank.iter_mut().flat_map(take_pipe).collect()
    }
}
