//! Connects the directory to its peers, as the node's tasks do.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::directory::Directory;
use crate::error::{Result, ensure};
use crate::id::PeerId;
use crate::link::Link;
use crate::os::{Fd, boot};
use crate::progress::Mailer;
use crate::session::Mail;
use crate::testing::kernel;
use crate::wire::directory::{Contact, Request};

/// The tokens from here on are the leader's, and the others those of the store beside it.
pub(super) const FIRST_TOKEN: u64 = 1 << 32;

pub(super) struct LeaderTasks {
    pub directory: Directory,
    started: Duration,
    store: (PeerId, Mailer<Mail>),
    /// By token. A peer has one only after its first message.
    sessions: BTreeMap<u64, (Link, Option<PeerId>)>,
    next_token: u64,
}

impl LeaderTasks {
    pub fn new(mut directory: Directory, store: &Contact, mailer: Mailer<Mail>) -> Self {
        directory.handle_own_store(Duration::ZERO, store.clone());
        let store = (store.peer, mailer);
        Self { directory, started: boot::uptime(), store, sessions: BTreeMap::new(), next_token: FIRST_TOKEN }
    }

    pub fn accept(&mut self, socket: Fd) {
        kernel::watch(&socket, Some(self.next_token));
        self.sessions.insert(self.next_token, (Link::new(socket), None));
        self.next_token += 1;
    }

    pub fn turn(&mut self, change: impl FnOnce(&mut Directory, Duration)) {
        // A run that has failed drops every process on the clock of the last one.
        change(&mut self.directory, boot::uptime().saturating_sub(self.started));
        while self.directory.poll_change().is_some() {}
        while let Some((peer, reply)) = self.directory.poll_reply() {
            if peer == self.store.0 {
                self.store.1.post(Mail::Reply(Box::new(reply)));
            } else if let Some((link, _)) = self.sessions.values_mut().find(|(_, of)| *of == Some(peer)) {
                link.queue(&reply);
                // A peer that has closed cannot be written to, but what it sent before that still counts.
                let _ = link.flush();
            }
        }
    }

    pub fn handle_store_request(&mut self, request: Request) {
        let store = self.store.0;
        self.turn(|directory, now| directory.handle_request(now, store, request));
    }

    /// Runs what is due, and returns how long it is until more is.
    pub fn keep_time(&mut self) -> Option<Duration> {
        loop {
            let left = self.directory.next_timeout()?.saturating_sub(boot::uptime() - self.started);
            if !left.is_zero() {
                return Some(left);
            }
            self.turn(Directory::handle_timeout);
        }
    }

    pub fn serve(&mut self, token: u64) {
        if self.converse(token).is_err()
            && let Some((_, Some(peer))) = self.sessions.remove(&token)
        {
            self.turn(|directory, now| directory.handle_disconnect(now, peer));
        }
    }

    fn converse(&mut self, token: u64) -> Result<()> {
        self.sessions.get_mut(&token).map(|session| session.0.fill()).transpose()?;
        while let Some((link, introduced)) = self.sessions.get_mut(&token) {
            if let Some(peer) = *introduced {
                let Some(request) = link.take::<Request>()? else { break };
                request.check()?;
                self.turn(|directory, now| directory.handle_request(now, peer, request));
                continue;
            }
            let Some(contact) = link.take::<Contact>()? else { break };
            let peer = contact.peer;
            ensure!(!self.directory.is_superseded(peer, token), PeerLost, "it has connected again");
            self.sessions.retain(|_, session| session.1 != Some(peer));
            self.turn(|directory, now| directory.handle_connect(now, contact, token));
            self.sessions.entry(token).and_modify(|session| session.1 = Some(peer));
        }
        Ok(())
    }
}
