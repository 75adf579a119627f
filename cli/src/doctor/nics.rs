//! The part of `doctor` that looks at each RDMA NIC, and at what it reaches.

use std::time::Duration;

use serde::Serialize;
use tensorwire::{DType, FetchOptions, NicInfo, OfferOptions, Peer, PutOptions, Transport, View};

use crate::{bench::pair::PrivateNode, connection::Connection, failure::Result, terminal};

/// A rail that does not answer is given up after half of this.
const STALL_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Serialize)]
pub struct Nic {
    name: String,
    usable: bool,
    detail: String,
    /// Why it does not reach the next usable NIC of this machine.
    notes: Vec<String>,
}

impl Nic {
    pub fn lines(&self) -> impl Iterator<Item = String> {
        let first =
            format!("  {:12} {:8}{}", self.name, if self.usable { "up" } else { "DOWN" }, self.detail);
        let notes = self.notes.iter().map(|note| format!("{:23}note: {note}", ""));
        [first].into_iter().chain(notes).map(|line| terminal::escape(&line))
    }
}

/// Every chosen NIC; none where `rdma` has a finding that says why.
pub fn check(chosen: Option<&[String]>) -> Vec<Nic> {
    let found = tensorwire::nics(chosen).unwrap_or_default();
    let usable: Vec<_> = found.iter().filter(|nic| nic.usable).map(|nic| nic.name.as_str()).collect();
    let check = |NicInfo { name, usable: is_usable, detail, .. }: &NicInfo| {
        let position = usable.iter().position(|other| other == name).filter(|_| usable.len() > 1);
        let note = position.map(|position| usable[(position + 1) % usable.len()]).and_then(|next| {
            let failure = read_through(name, next).err()?;
            Some(format!(
                "it does not reach {next}, which is normal only if their fabrics are separate: {failure}"
            ))
        });
        Nic {
            name: name.clone(),
            usable: *is_usable,
            detail: detail.clone(),
            notes: note.into_iter().collect(),
        }
    };
    std::thread::scope(|scope| {
        let checks: Vec<_> = found.iter().map(|nic| scope.spawn(|| check(nic))).collect();
        checks.into_iter().map(|check| check.join().expect("a check does not panic")).collect()
    })
}

fn byte() -> Result<View> {
    Ok(View::from_bytes([1], DType::U8, &[1])?)
}

/// A link over `rdma` opens only once a READ has crossed one of its rails, so any fetch is proof.
fn read_through(ours: &str, theirs: &str) -> Result<()> {
    let node = PrivateNode::start()?;
    let connect =
        |nic| Peer::connect(&node.options(Transport::Rdma).nics([nic]).stall_timeout(STALL_TIMEOUT));
    let (reader, owner) = (connect(ours)?, connect(theirs)?);
    owner.publish([("probe", byte()?)], &OfferOptions::default())?;
    reader.get(["probe"], &FetchOptions::default())?;
    Ok(())
}

/// Why `rdma` does not reach the node's store, if it has one and that is so.
pub fn check_store(connection: &Connection) -> Option<String> {
    let put = || -> Result<()> {
        let peer = Peer::connect(&connection.options()?.transports([Transport::Rdma]))?;
        let (key, brief) = (
            format!("tensorwire/doctor/{}", peer.id()),
            PutOptions::default().evictable(true).ttl(STALL_TIMEOUT),
        );
        if peer.nodes()?.iter().any(|node| node.store_bytes > 0) {
            peer.put([(&key, byte()?)], &brief.wait(Duration::ZERO))?;
            peer.delete([&key], None)?;
        }
        Ok(())
    };
    put().err().map(|failure| format!("a put into its store over rdma failed: {failure}"))
}
