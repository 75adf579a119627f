//! Joins a group, on the peer's set-up thread: asks the node for its rank, then connects to every other rank.
//!
//! Of each pair the higher rank dials. The lower has no connection by which to see it die before that,
//! so whenever nothing has happened for a moment, it probes one of those that have not called.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::call::GroupRank;
use super::exchange::{Endpoint, Partners};
use super::generation::OwnGeneration;
use super::pipe::Pipe;
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::link::{Conn, Port, Rings, within};
use crate::os::{Poller, socket};
use crate::peer::Support;
use crate::transport::Process;
use crate::wire::directory::Join;
use crate::wire::group::GenerationWord;

const PROBE_AFTER: Duration = Duration::from_millis(100);

/// `callers` gives the connections of the ranks that dial this one.
pub(super) async fn join(
    support: Support,
    join: Join,
    mut callers: mpsc::Receiver<(u32, Conn)>,
    poller: Arc<Poller>,
) -> Result<Partners> {
    let (own, size) = (join.rank, join.size);
    let roster = support.join(join).await?;
    ensure!(roster.len() == size as usize, Io, "the node named {} ranks of {size}", roster.len());
    let (mut endpoints, mut tasks) = (Vec::from_iter((0..size).map(|_| None)), JoinSet::new());
    endpoints[own as usize] = Some(Endpoint::new(Pipe::default(), Some(OwnGeneration::new()?)));
    for (rank, (contact, member)) in (0..own).zip(roster.iter().cloned()) {
        let (support, poller) = (support.clone(), Arc::clone(&poller));
        tasks.spawn(async move {
            let endpoint = async {
                let conn = support.call_rank(&contact, member, own).await?;
                handshake(conn, rank, true, &support, &poller).await
            };
            (rank, endpoint.await)
        });
    }
    let lost = |rank: u32, cause: Error| {
        cause.context(format_args!("cannot meet rank {rank} (peer {})", roster[rank as usize].0.peer))
    };
    let (mut awaited, mut probes) = (BTreeSet::from_iter(own + 1..size), JoinSet::new());
    let mut to_probe = VecDeque::from_iter(own + 1..size);
    while let Some(absent) = endpoints.iter().position(Option::is_none) {
        let next = async {
            loop {
                // A rank that has called, joined and left again is no loss, so callers go first.
                tokio::select! {
                    biased;
                    Some((rank, conn)) = callers.recv() => {
                        let (support, poller) = (support.clone(), Arc::clone(&poller));
                        if awaited.remove(&rank) {
                            tasks.spawn(async move { (rank, handshake(conn, rank, false, &support, &poller).await) });
                            return Ok(None);
                        }
                    }
                    Some(endpoint) = tasks.join_next() => {
                        return endpoint.map(Some).map_err(|_| error!(Internal, "a set-up task panicked"));
                    }
                    Some(Ok((rank, answer))) = probes.join_next() => match Result::<()>::err(answer) {
                        Some(cause) if awaited.contains(&rank) && cause.kind() == ErrorKind::PeerLost => {
                            return Ok(Some((rank, Err(cause))));
                        }
                        _ => to_probe.push_back(rank),
                    },
                    () = tokio::time::sleep(PROBE_AFTER) => {
                        to_probe.retain(|rank| awaited.contains(rank));
                        let Some(rank) = to_probe.pop_front() else { continue };
                        let (support, (contact, member)) = (support.clone(), roster[rank as usize].clone());
                        probes.spawn(async move { (rank, support.call_rank(&contact, member, own).await.map(drop)) });
                    }
                }
            }
        };
        let next = within(support.stall_timeout(), next).await.map_err(|cause| lost(absent as u32, cause))?;
        if let Some((rank, endpoint)) = next {
            endpoints[rank as usize] = Some(endpoint.map_err(|cause| lost(rank, cause))?);
        }
    }
    let contacts = roster.iter().map(|member| member.0.clone()).collect();
    Ok(Partners::new(GroupRank { rank: own, size }, contacts, endpoints.into_iter().flatten().collect()))
}

/// On one machine, the end that was dialled makes the rings, and each tries the other's generation word.
async fn handshake(
    mut conn: Conn,
    rank: u32,
    dialled: bool,
    support: &Support,
    poller: &Arc<Poller>,
) -> Result<Endpoint> {
    let port = |conn: Conn| Port::new(conn.into_link(), poller, rank.into(), false);
    if !conn.link().is_local() {
        return Ok(Endpoint::new(Pipe::new(port(conn)?, None), None));
    }
    let generation = support.reads_processes().then(OwnGeneration::new).transpose()?;
    let made = (!dialled).then(Rings::create).transpose()?.map(|(rings, memory)| {
        conn.link().queue_fd(Arc::new(memory));
        rings
    });
    conn.send(&generation.as_ref().map(OwnGeneration::get)).await?;
    let theirs: Option<GenerationWord> = conn.receive().await?;
    let rings = match made {
        Some(rings) => rings,
        None => Rings::open(&conn.link().take_fd()?)?,
    };
    let pid = socket::remote_pid(conn.link().socket()).filter(|_| support.reads_processes());
    let process =
        theirs.map(|GenerationWord { address, value }| (Process::probe(pid, address, value), address));
    Ok(Endpoint { process, ..Endpoint::new(Pipe::new(port(conn)?, Some(rings)), generation) })
}
