//! The role of a node whose cluster elects its leader: it leads, knows who does, or waits to hear.
//!
//! Its store is an ordinary peer of whichever node leads, its own included, and so outlives any term.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::health::Health;
use super::journal::Journal;
use super::leader::{CarriedJournal, INCARNATION_STEP, Lead, Leader};
use crate::directory::Predecessor;
use crate::error::{Result, ensure};
use crate::link::{Conn, broken};
use crate::os::socket;
use crate::wire::directory::{Contact, JournalCopy, NodeInfo};
use crate::wire::handshake::Secret;
use crate::wire::message::{Greeting, Welcome};

/// Terms stay below this, so that each has an incarnation.
const TERM_END: u64 = 1 << 44;

#[derive(Clone)]
enum Role {
    Vacant,
    Leads(Arc<Leader>),
    Follows(SocketAddr),
}

pub(super) struct ElectedRole {
    /// With the latest term that the node has heard of.
    role: watch::Sender<(u64, Role)>,
    /// There has been a leader, whether or not the node has heard of its term.
    has_predecessor: AtomicBool,
    info: NodeInfo,
    /// Where the other machines reach this node.
    reach: SocketAddr,
    lease: Duration,
    secret: Secret,
    store: Option<Contact>,
}

impl std::fmt::Debug for ElectedRole {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ElectedRole").field("term", &self.role.borrow().0).finish_non_exhaustive()
    }
}

fn check_term(term: u64) -> Result<()> {
    ensure!((1..TERM_END).contains(&term), InvalidArgument, "term {term} is outside 1 to 2^44 - 1");
    Ok(())
}

impl ElectedRole {
    pub fn new(
        info: NodeInfo,
        reach: SocketAddr,
        lease: Duration,
        secret: Secret,
        store: Option<Contact>,
    ) -> Self {
        let role = watch::Sender::new((0, Role::Vacant));
        Self { role, has_predecessor: AtomicBool::new(false), info, reach, lease, secret, store }
    }

    /// Begins or prolongs a term. Call it on the node's runtime.
    pub fn lead(&self, term: u64, until: Instant) -> Result<()> {
        let (latest, role) = self.role.borrow().clone();
        if term == latest && matches!(role, Role::Leads(leader) if leader.extend(until)) {
            return Ok(());
        }
        self.begin_term(term, until, None).map(drop)
    }

    pub fn lead_with_journal(&self, term: u64, until: Instant, inherited: JournalCopy) -> Result<Journal> {
        let (sender, pages) = mpsc::channel();
        let leader = self.begin_term(term, until, Some((inherited, sender)))?;
        Ok(Journal { leader: Arc::downgrade(&leader), pages })
    }

    fn begin_term(&self, term: u64, until: Instant, journal: Option<CarriedJournal>) -> Result<Arc<Leader>> {
        check_term(term)?;
        let latest = self.role.borrow().0;
        ensure!(term > latest, Closed, "term {term} has ended for this node; it needs one above {latest}");
        ensure!(Instant::now() < until, Closed, "term {term} has ended before it began");
        self.resign();
        let has_pages = journal.as_ref().is_some_and(|journal| !journal.0.pages().is_empty());
        let predecessor = match latest {
            0 if self.has_predecessor.load(Ordering::Relaxed) || has_pages => Predecessor::Unknown,
            0 => Predecessor::None,
            latest => Predecessor::Incarnation(latest * INCARNATION_STEP),
        };
        let (until, health) = (Some(until), Health::default());
        let lead = Lead { term, until, predecessor, everywhere: false, journal, health };
        let leader = Leader::start(self.info.clone(), self.lease, &self.secret, lead);
        tracing::info!(term, "this node leads");
        self.role.send_replace((term, Role::Leads(Arc::clone(&leader))));
        Ok(leader)
    }

    pub fn succeed(&self) {
        self.has_predecessor.store(true, Ordering::Relaxed);
    }

    pub fn follow(&self, term: u64, leader: SocketAddr) -> Result<()> {
        check_term(term)?;
        let latest = self.role.borrow().0;
        ensure!(term >= latest, Closed, "term {term} has ended; this node knows of term {latest}");
        if term > latest {
            self.resign();
            tracing::info!(term, %leader, "this node follows");
            self.role.send_replace((term, Role::Follows(leader)));
        }
        Ok(())
    }

    pub fn resign(&self) {
        self.role.send_if_modified(|(_, role)| {
            let Role::Leads(leader) = role else { return false };
            leader.end();
            *role = Role::Vacant;
            true
        });
    }

    pub async fn serve(&self, mut conn: Conn, greeting: Greeting) -> Result<()> {
        let mut changes = self.role.subscribe();
        let (term, role) = changes.borrow_and_update().clone();
        // A peer listens on the interface that reaches the leader, and that must outlast this leader.
        let came_to = socket::local_address(conn.link().socket()).map_err(broken)?;
        let is_too_near = came_to.ip().is_loopback() && !self.reach.ip().is_loopback();
        let store = self.store.clone();
        let leader = match role {
            Role::Leads(leader) if leader.leads() && !is_too_near => {
                return leader.serve(conn, greeting, store).await;
            }
            Role::Leads(leader) => leader.leads().then_some(self.reach),
            Role::Follows(leader) => Some(leader),
            Role::Vacant => None,
        };
        let (node, lease, vacant) = (self.info.id, self.lease, leader.is_none());
        let welcome = Welcome { node, lease, everywhere: false, store, leader, term, vacant };
        super::welcome(&mut conn, greeting, Ok(welcome)).await?;
        // The peer says no more. When the connection closes, it asks again who leads.
        tokio::select! {
            result = conn.receive() => result,
            _ = changes.changed() => Ok(()),
        }
    }
}
