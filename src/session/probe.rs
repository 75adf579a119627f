//! Looks at the address of a leader that is silent or lost, for a [`Sign`] that it is not at work.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::witness::{Sighting, Sign};
use super::{Joiner, LeaderId, LeaderInfo, Mail};
use crate::error::Result;
use crate::link::{Conn, within};
use crate::os::{Fd, boot, socket};
use crate::wire::directory::recovery_period;
use crate::wire::handshake::Secret;
use crate::wire::message::{Greeting, Welcome};

/// A leader that is silent for this long knows afterwards that it was stopped.
pub(crate) fn patience(lease: Duration) -> Duration {
    recovery_period(lease) / 8 * 3
}

struct Probe<Report> {
    address: SocketAddr,
    leader: LeaderId,
    patience: Duration,
    secret: Secret,
    /// The [`Prober`]'s flag.
    is_open: Weak<AtomicBool>,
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
                if !self.is_open.upgrade()?.swap(true, Ordering::Relaxed) {
                    self.keep_open(socket).await;
                    self.is_open.upgrade()?.store(false, Ordering::Relaxed);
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
    async fn keep_open(&self, mut socket: Fd) -> Option<()> {
        while self.is_open.strong_count() > 0 {
            let from = boot::uptime();
            socket::send_keepalive(&socket).ok()?;
            loop {
                let heard = socket::await_first_byte(socket, self.patience / 3).await;
                (socket, _) = heard.ok().filter(|heard| !heard.1)?;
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

/// Probes one leader, from the first time until that next answers.
///
/// One unanswered probe stays open for as long as this lives, and sets the flag. Each new connection to a stopped
/// leader would take a place in its accept queue, and a full queue gives no sign.
#[derive(Default)]
pub(super) struct Prober(Arc<AtomicBool>);

impl Prober {
    /// What it finds comes as [`Mail::Sighting`].
    pub fn probe(&self, Joiner { config, runtime, mailer, .. }: &Joiner, leader: &LeaderInfo) {
        let (address, patience, leader) =
            (leader.address, patience(leader.lease), (leader.node, leader.term));
        #[cfg(test)]
        if crate::testing::kernel::is_on() {
            return crate::testing::kernel::Call::Probe(leader).place();
        }
        if self.0.load(Ordering::Relaxed) {
            return;
        }
        let sightings = mailer.map(move |sighting| Mail::Sighting(leader, sighting));
        let (secret, report) = (config.secret.clone(), move |sighting| sightings.post(sighting));
        let probe = Probe { address, leader, patience, secret, is_open: Arc::downgrade(&self.0), report };
        runtime.spawn(mailer.supervise(async move { _ = probe.look().await }));
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::io::Read;

    use super::*;
    use crate::id::NodeId;

    #[test]
    fn a_stopped_leader_gives_more_signs_than_its_accept_queue_has_places() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        rustix::net::listen(&listener, 1).unwrap();
        let (flag, signs) = (Arc::<AtomicBool>::default(), Cell::new(0));
        let (is_open, flag) = (Arc::downgrade(&flag), Cell::new(Some(flag)));
        let report = |sighting: Sighting| {
            assert_eq!(sighting.sign, Sign::Stopped);
            signs.set(signs.get() + 1);
            if signs.get() == 6 {
                flag.set(None);
            }
        };
        let (address, patience) = (listener.local_addr().unwrap(), Duration::from_millis(300));
        let probe =
            Probe { address, leader: (NodeId(1), 0), patience, secret: Secret::new(""), is_open, report };
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(probe.look());
        assert_eq!(signs.get(), 6);
        assert_eq!(listener.accept().unwrap().0.read(&mut [0]).unwrap(), 0, "a keepalive is in the stream");
    }
}
