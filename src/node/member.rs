//! A node as a member of its cluster: the engine that runs its store, and that stands for it at the leader.
//!
//! A joined or elected node is listed while that engine's lease stands, so dying, freezing and returning need no
//! rules of their own.

use std::sync::Arc;
use std::time::Instant;

use crate::engine::{Context, Driver, Event, Role, Settings, Start};
use crate::error::{Result, error};
use crate::id::OfferId;
use crate::link::Conn;
use crate::progress::Mailer;
use crate::store::{self, JobResult, Storage};
use crate::transfer::{Connector, OfferSource, ReadEvent, Server};
use crate::wire::directory::{ClusterRequest, NodeInfo};
use crate::wire::message::{Greeting, Welcome};

pub(crate) struct Member {
    store: store::Server,
    has_store: bool,
    /// What it tells each leader of its node. A fixed leader's own store tells nothing.
    node: Option<Box<NodeInfo>>,
}

impl Member {
    pub fn new(
        storage: Storage,
        node: Option<NodeInfo>,
        connector: &Connector,
        mailer: Mailer<JobResult>,
    ) -> Self {
        let (has_store, node) = (!storage.is_empty(), node.map(Box::new));
        Self {
            store: store::Server::new(storage, node.is_some(), connector.offer_table(), mailer),
            has_store,
            node,
        }
    }

    pub(super) fn start(
        settings: Settings,
        start: Start,
        storage: Storage,
        node: Option<NodeInfo>,
    ) -> Result<Arc<Driver<Self>>> {
        let driver =
            Driver::start(settings, start, |connector, mailer| Self::new(storage, node, connector, mailer))?;
        driver.shared.with_role(|member, cx| member.restate(cx, true))?;
        Ok(Arc::new(driver))
    }

    /// What a joined node tells a peer that connects to it.
    fn referral(&self, cx: &Context) -> Option<Welcome> {
        let leader = cx.session.leader();
        Some(Welcome {
            node: self.node.as_ref()?.id,
            lease: leader.lease,
            everywhere: false,
            store: self.has_store.then(|| cx.connector.contact.clone()),
            leader: Some(leader.address),
            term: leader.term,
            vacant: false,
        })
    }
}

/// A joined node's listener: it gives each peer its store, and sends it on to the leader.
pub(super) async fn refer(member: &Driver<Member>, mut conn: Conn, greeting: Greeting) -> Result<()> {
    let referral = member.shared.with_role(|member, cx| member.referral(cx));
    let referral = referral.ok().flatten().ok_or_else(|| error!(Unavailable, "the node is closing"));
    super::welcome(&mut conn, greeting, referral).await?;
    // The peer says no more. It keeps the connection to see this node end.
    conn.receive().await
}

impl Role for Member {
    type Mail = JobResult;

    fn handle(&mut self, cx: &mut Context, server: &mut Server, event: Event<JobResult>) {
        match event {
            Event::Mail(result) => self.store.handle_job(result),
            Event::Ready(token) => self.store.handle_ready(cx, server, token),
            Event::Reply(reply) => self.store.handle_reply(cx, server, reply),
            Event::Read(ReadEvent::Piece(end)) => self.store.handle_pulled(cx, end),
            Event::Outage(outage) => self.store.handle_outage(&outage),
            Event::TurnEnds => self.store.run(cx, server),
            _ => {}
        }
    }

    fn source<'a>(&'a mut self, cx: &'a mut Context) -> impl OfferSource + 'a {
        self.store.source(cx)
    }

    fn restate(&mut self, cx: &mut Context, is_new_leader: bool) -> Vec<OfferId> {
        let Some(node) = self.node.clone() else { return Vec::new() };
        cx.session.push_cluster(ClusterRequest::Enlist(node));
        self.store.restate(cx, is_new_leader)
    }

    fn is_store(&self) -> bool {
        self.has_store
    }

    fn next_due(&self) -> Option<Instant> {
        self.store.next_due()
    }
}
