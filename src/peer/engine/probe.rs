//! Looks at the address of a leader that is silent or lost, for a [`Sign`] that it is not at work.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::witness::{Sighting, Sign};
use super::{Engine, Event};
use crate::error::Result;
use crate::id::NodeId;
use crate::link::{Conn, within};
use crate::os::{Fd, boot, socket};
use crate::wire::directory::recovery_period;
use crate::wire::handshake::Secret;
use crate::wire::message::{Greeting, Welcome};

/// A leader's node and term.
pub(in crate::peer) type Leader = (NodeId, u64);

/// A leader that is silent for this long knows afterwards that it was stopped.
pub(in crate::peer) fn patience(lease: Duration) -> Duration {
    recovery_period(lease) / 8 * 3
}

/// Lets one unanswered probe stay open, for as long as this lives.
///
/// Each new connection to a stopped leader takes a place in its accept queue, and a full queue gives no sign.
#[derive(Debug, Default)]
pub(super) struct Vigil {
    is_kept: AtomicBool,
}

struct Probe<Report> {
    address: SocketAddr,
    leader: Leader,
    patience: Duration,
    secret: Secret,
    vigil: Weak<Vigil>,
    report: Report,
}

impl<Report: Fn(Sighting)> Probe<Report> {
    async fn look(&self) -> Option<()> {
        let from = boot::uptime();
        let connected = tokio::time::timeout(self.patience, socket::connect_tcp(self.address)).await.ok()?;
        let sighting = |sign| Sighting { sign, from, to: boot::uptime() };
        let stopped = sighting(Sign::Stopped);
        let socket = match async { socket::await_first_byte(connected?, self.patience).await }.await {
            Ok((socket, true)) => socket,
            Ok((socket, false)) => {
                (self.report)(stopped);
                if !self.vigil.upgrade()?.is_kept.swap(true, Ordering::Relaxed) {
                    self.keep_vigil(socket).await;
                    self.vigil.upgrade()?.is_kept.store(false, Ordering::Relaxed);
                }
                return Some(());
            }
            Err(cause) => return socket::is_refusal(&cause).then(|| (self.report)(sighting(Sign::Refused))),
        };
        let greet = async {
            Conn::dial(socket, &self.secret, &Greeting::Node).await?.receive::<Result<Welcome>>().await?
        };
        let welcome = within(self.patience, greet).await.ok()?;
        let is_replaced = (welcome.node, welcome.term) != self.leader || welcome.vacant;
        is_replaced.then(|| (self.report)(sighting(Sign::Replaced)))
    }

    /// Reports each keepalive that the machine acknowledges while the process stays silent.
    async fn keep_vigil(&self, mut socket: Fd) -> Option<()> {
        while self.vigil.strong_count() > 0 {
            let from = boot::uptime();
            socket::send_keepalive(&socket).ok()?;
            loop {
                (socket, _) = socket::await_first_byte(socket, self.patience / 3)
                    .await
                    .ok()
                    .filter(|heard| !heard.1)?;
                if socket::is_acknowledged(&socket) {
                    break;
                } else if boot::uptime() > from + self.patience {
                    return None;
                }
            }
            (self.report)(Sighting { sign: Sign::Stopped, from, to: boot::uptime() });
        }
        Some(())
    }
}

impl Engine {
    /// What it finds comes to [`Self::handle_sighting`].
    pub(super) fn probe_leader(&mut self) {
        let (address, leader) = (self.session.leader, self.session.leader_id());
        #[cfg(test)]
        if crate::testing::kernel::is_on() {
            return crate::peer::simulation::calls::Call::Probe(leader).place();
        }
        let vigil = self.session.vigil.get_or_insert_default();
        if vigil.is_kept.load(Ordering::Relaxed) {
            return;
        }
        let (vigil, mailbox) = (Arc::downgrade(vigil), Arc::clone(&self.mailbox));
        let (secret, patience) = (self.setup.settings.secret.clone(), patience(self.session.lease()));
        let report = move |sighting| {
            mailbox.post(Event::Call(Box::new(move |engine| engine.handle_sighting(leader, sighting))));
        };
        let probe = Probe { address, leader, patience, secret, vigil, report };
        self.setup.runtime.spawn(self.mailbox.supervise(async move { _ = probe.look().await }));
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::io::Read;

    use super::*;

    #[test]
    fn a_stopped_leader_gives_more_signs_than_its_accept_queue_has_places() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        rustix::net::listen(&listener, 1).unwrap();
        let (vigil, signs) = (Arc::<Vigil>::default(), Cell::new(0));
        let (weak, vigil) = (Arc::downgrade(&vigil), Cell::new(Some(vigil)));
        let report = |sighting: Sighting| {
            assert_eq!(sighting.sign, Sign::Stopped);
            signs.set(signs.get() + 1);
            if signs.get() == 6 {
                vigil.set(None);
            }
        };
        let (address, patience) = (listener.local_addr().unwrap(), Duration::from_millis(300));
        let probe =
            Probe { address, leader: (NodeId(1), 0), patience, secret: Secret::new(""), vigil: weak, report };
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(probe.look());
        assert_eq!(signs.get(), 6);
        assert_eq!(listener.accept().unwrap().0.read(&mut [0]).unwrap(), 0, "a keepalive is in the stream");
    }
}
