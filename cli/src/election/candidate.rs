//! One node's part in the election, a round at a time.
//!
//! Its keys in etcd hang on one lease. Whoever writes the leader's key while there is none leads, for
//! as long as a majority of etcd confirms both the lease and the key.

use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};
use tensorwire::Node;

use super::{
    etcd::{self, Entry, Etcd, LeaseId, Result},
    journal,
};

/// The value of a node's key, and with a term, of the leader's.
#[derive(Serialize, Deserialize)]
struct Registration {
    node: String,
    address: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    term: Option<u64>,
}

pub struct Candidate {
    etcd: Etcd,
    /// The prefix of this cluster's keys in etcd.
    prefix: String,
    lease_time: Duration,
    lease: Option<LeaseId>,
    is_registered: bool,
    /// The latest term that the node has been told of.
    term: u64,
    /// A term that it has won, and the journal that it has read since.
    inherited: Option<(u64, Vec<Vec<u8>>)>,
}

impl Candidate {
    pub fn new(etcd: Etcd, cluster: &str, lease_time: Duration) -> Self {
        let prefix = format!("/tensorwire/{cluster}/");
        Self { etcd, prefix, lease_time, lease: None, is_registered: false, term: 0, inherited: None }
    }

    /// Keeps the node registered, and tells it who leads. False if that is not settled, so that another round is due at once.
    pub fn round(&mut self, node: &Node) -> Result<bool> {
        let registration = |term| {
            let registration =
                Registration { node: node.id().to_string(), address: node.address().into(), term };
            serde_json::to_string(&registration).expect("a registration is plain data")
        };
        let lease = match self.lease {
            Some(lease) => lease,
            None => *self.lease.insert(self.etcd.grant(self.lease_time)?),
        };
        let Some((renewed, time)) = self.etcd.keep_alive(lease)? else {
            tracing::warn!("this node's lease in etcd has ended; it registers again");
            (self.lease, self.is_registered) = (None, false);
            return node.resign().map(|()| false).map_err(|error| error.to_string());
        };
        if !self.is_registered {
            let key = format!("{}nodes/{}", self.prefix, node.id());
            self.etcd.write_if(&[], &[etcd::put(&key, registration(None), Some(lease))])?;
            self.is_registered = true;
        }

        // A member that is cut off may renew a lease, but cannot answer this.
        let (leader_key, term_key) = (format!("{}leader", self.prefix), format!("{}term", self.prefix));
        let [leader, last_term] = self.etcd.get([&leader_key, &term_key])?;
        let Some(leader) = leader else {
            node.resign().map_err(|error| error.to_string())?;
            if last_term.is_some() {
                node.succeed().map_err(|error| error.to_string())?;
            }
            let term = self.next_term(last_term.as_ref());
            self.etcd.write_if(
                &[(&leader_key, 0), (&term_key, last_term.map_or(0, |entry| entry.revision))],
                &[
                    etcd::put(&leader_key, registration(Some(term)), Some(lease)),
                    etcd::put(&term_key, term.to_string(), None),
                ],
            )?;
            return Ok(false);
        };
        let Ok(Registration { node: id, address, term: Some(term) }) = serde_json::from_slice(&leader.value)
        else {
            return Err(format!("the key {leader_key} in etcd was not written by tensorwire; delete it"));
        };
        if id != node.id().to_string() {
            if term != self.term {
                node.follow(term, &address)
                    .map_err(|error| format!("cannot follow {leader_key}: {error}"))?;
                self.term = term;
            }
            return Ok(true);
        }
        // A tenth is left for clocks that drift.
        let end = renewed + time.min(self.lease_time) / 10 * 9;
        let until = || Instant::now() + end.saturating_sub(etcd::uptime());
        if leader.lease == lease && term == self.term && node.lead(term, until()).is_ok() {
            return Ok(true);
        }
        if let Some(last_term) = last_term.filter(|_| leader.lease == lease && term > self.term) {
            let Some((_, entries)) = self.inherited.take().filter(|inherited| inherited.0 == term) else {
                // Reading the journal may take a while, so the term begins with a fresh renewal.
                self.inherited = Some((term, journal::read(&mut self.etcd, &self.prefix, lease)?));
                return Ok(false);
            };
            self.term = term;
            if let Ok(kept) = node.lead_with_journal(term, until(), &entries)
                && journal::keep(kept, self.etcd.clone(), &self.prefix, term, last_term.revision).is_ok()
            {
                return Ok(true);
            }
        }
        self.term = self.term.max(term);
        // The node's own clock has ended the term, and it is never taken up again.
        node.resign().map_err(|error| error.to_string())?;
        self.etcd.revoke(leader.lease).map(|()| false)
    }

    /// Terms start from the time of day, so that they also ascend across the loss of etcd's data.
    fn next_term(&self, last: Option<&Entry>) -> u64 {
        let last = last.and_then(|entry| str::from_utf8(&entry.value).ok()?.parse().ok()).unwrap_or(0);
        let now_ms = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_millis() as u64);
        self.term.max(last).saturating_add(1).max(now_ms)
    }

    /// Lets another node take over at once.
    pub fn withdraw(&mut self, node: &Node) {
        if let (Ok(()), Some(lease)) = (node.resign(), self.lease.take())
            && let Err(reason) = self.etcd.revoke(lease)
        {
            tracing::warn!(reason, "this node stays in etcd until its lease ends");
        }
    }
}
