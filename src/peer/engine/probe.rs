//! Looks at the address of a leader that is silent or lost, for a [`Sign`] that it is not at work.

use std::net::SocketAddr;
use std::time::Duration;

use super::witness::{Sighting, Sign};
use super::{Engine, Event};
use crate::directory::muster;
use crate::error::Result;
use crate::id::NodeId;
use crate::link::{Conn, within};
use crate::os::{boot, socket};
use crate::wire::handshake::Secret;
use crate::wire::message::{Greeting, Welcome};

/// A leader's node and term.
pub(in crate::peer) type Leader = (NodeId, u64);

/// A leader that is silent for this long knows afterwards that it was stopped.
pub(in crate::peer) fn patience(lease: Duration) -> Duration {
    muster(lease) / 8 * 3
}

async fn look(address: SocketAddr, leader: Leader, patience: Duration, secret: &Secret) -> Option<Sighting> {
    let from = boot::uptime();
    let connected = tokio::time::timeout(patience, socket::connect_tcp(address)).await.ok()?;
    let sighting = |sign| Sighting { sign, from, to: boot::uptime() };
    let stopped = sighting(Sign::Stopped);
    let socket = match async { socket::unless_silent(connected?, patience).await }.await {
        Ok(Some(socket)) => socket,
        Ok(None) => return Some(stopped),
        Err(cause) => return socket::is_refusal(&cause).then(|| sighting(Sign::Refused)),
    };
    let greet =
        async { Conn::dial(socket, secret, &Greeting::Node).await?.receive::<Result<Welcome>>().await? };
    let welcome = within(patience, greet).await.ok()?;
    ((welcome.node, welcome.term) != leader || welcome.vacant).then(|| sighting(Sign::Replaced))
}

impl Engine {
    /// What it finds comes to [`Self::handle_sighting`].
    pub(super) fn probe_leader(&self) {
        let (address, leader) = (self.session.leader, self.session.leader_id());
        #[cfg(test)]
        if crate::os::simulated::is_on() {
            return crate::peer::simulation::calls::Call::Probe(leader).place();
        }
        let (secret, mailbox) = (self.setup.settings.secret.clone(), std::sync::Arc::clone(&self.mailbox));
        let patience = patience(self.session.lease());
        self.setup.runtime.spawn(async move {
            if let Some(sighting) = look(address, leader, patience, &secret).await {
                mailbox.post(Event::Call(Box::new(move |engine| engine.handle_sighting(leader, sighting))));
            }
        });
    }
}
