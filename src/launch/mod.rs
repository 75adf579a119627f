//! Joins the group that a launcher has started this process in.
//!
//! `job` reads the variables of the `launchers`, with `ancestry` to tell nested ones apart, and refuses
//! those of `unknown` ones. `hosting` provides a node for a job on one machine that names none.

mod ancestry;
mod hosting;
mod job;
mod launchers;
mod unknown;

use std::time::Duration;

use crate::error::{Result, ensure};
use crate::group::Group;
use crate::os::{self, env};
use crate::peer::{Peer, PeerOptions};
use crate::progress::Op;
use hosting::SharedNode;
use job::Job;

impl Group {
    /// Connects, and joins the other ranks of this process's job, waiting up to `wait` for them.
    ///
    /// The rank and size come from `tensorwire run`, `torchrun`, an `mpirun`, Slurm, Flux, PALS or PMI.
    /// Without a launcher the group has one rank, and under an unknown one the call fails. Keep the peer:
    /// closing it ends the group.
    ///
    /// If neither `options` nor `TENSORWIRE_ADDRESS` names a node, one rank of a job on one machine
    /// runs one. Closing that rank's peer waits up to 10 s for the others to close theirs.
    pub fn from_env(options: &PeerOptions, wait: Duration) -> Result<(Peer, Self)> {
        let (peer, group, joining) = Self::from_env_async(options, wait)?;
        joining.result()?;
        Ok((peer, group))
    }

    /// Connects, and starts the join of [`from_env`](Self::from_env). The group is usable once the op has succeeded.
    pub fn from_env_async(options: &PeerOptions, wait: Duration) -> Result<(Peer, Self, Op)> {
        let named = env::text_unless(&options.address, "ADDRESS")?.is_some();
        let job = Job::find(&ancestry::lineage(), os::machine(), named, ancestry::has_started)?;
        tracing::info!(launcher = job.launcher, job.rank, job.size, "found the job");
        ensure!(
            named || job.on_one_machine,
            Unavailable,
            "this job of {} may span several machines, and names no node; start one with `tensorwire serve \
             --listen 0.0.0.0:7470`, and give every rank TENSORWIRE_ADDRESS=HOST:7470",
            job.launcher
        );
        let name = job.group_name?;
        let peer = if named {
            Peer::connect(options)?
        } else {
            let (node, address) = SharedNode::find(&name, job.size, &options.token)?;
            Peer::connect(&options.clone().address(address))?.keeping(node)
        };
        let (group, joining) = peer.group_async(&name, job.rank, job.size, wait)?;
        Ok((peer, group, joining))
    }
}
