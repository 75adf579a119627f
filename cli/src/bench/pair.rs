//! A private node, an owner process, and a reader in this process.

use std::{
    env,
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
};

use rustix::rand::{GetRandomFlags, getrandom};
use tensorwire::{Node, NodeOptions, Peer, PeerOptions, Transport};

use super::{
    owner,
    reader::Reader,
    workload::{self, Memory},
};
use crate::failure::{Exit, Failure, Result};

const LOOPBACK: &str = "127.0.0.1";

/// A node on loopback with a token of its own.
pub struct PrivateNode {
    node: Node,
    token: String,
}

impl PrivateNode {
    pub fn start() -> Result<PrivateNode> {
        let mut secret = [0; 16];
        getrandom(&mut secret, GetRandomFlags::empty())
            .map_err(|error| Failure::io("make a token", error))?;
        let token = format!("{:032x}", u128::from_le_bytes(secret));
        Ok(PrivateNode { node: Node::start(&NodeOptions::default().token(&token).store_bytes(0))?, token })
    }

    pub fn options(&self, transport: Transport) -> PeerOptions {
        let options = PeerOptions::default().address(self.node.address()).token(&self.token);
        options.transports([transport]).listen(LOOPBACK).advertise(LOOPBACK)
    }
}

/// The fields drop in this order, so that nobody sees another vanish.
pub struct Pair {
    pub reader: Reader,
    _owner: OwnerProcess,
    _node: PrivateNode,
}

impl Pair {
    pub fn start(
        transport: Transport,
        nics: Option<&[String]>,
        memory: Memory,
        pool_bytes: u64,
    ) -> Result<Pair> {
        let node = PrivateNode::start()?;
        let mut options = node.options(transport);
        options.nics = nics.map(<[_]>::to_vec);
        let peer = Peer::connect(&options)?;
        let owner =
            OwnerProcess::start(&node, transport, nics, &[&workload::name(memory), &pool_bytes.to_string()])?;
        Ok(Pair { reader: Reader::new(peer, transport, memory)?, _owner: owner, _node: node })
    }
}

pub struct OwnerProcess(Child);

impl OwnerProcess {
    /// Returns once it has published.
    pub fn start(
        node: &PrivateNode,
        transport: Transport,
        nics: Option<&[String]>,
        arguments: &[&str],
    ) -> Result<OwnerProcess> {
        let failure = |error| Failure::io("start the second process", error);
        let child = Command::new(env::current_exe().map_err(failure)?)
            .arg("bench-owner")
            .args(arguments)
            .env("TENSORWIRE_ADDRESS", node.node.address())
            .env("TENSORWIRE_TOKEN", &node.token)
            .env("TENSORWIRE_TRANSPORTS", transport.name())
            .env("TENSORWIRE_LISTEN", LOOPBACK)
            .envs(nics.map(|nics| ("TENSORWIRE_NICS", nics.join(","))))
            .env_remove("TENSORWIRE_ADVERTISE")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn();
        let mut owner = OwnerProcess(child.map_err(failure)?);
        let stdout = owner.0.stdout.take().expect("stdout is piped");
        let mut line = String::new();
        BufReader::new(stdout).read_line(&mut line).map_err(failure)?;
        if line.trim_end() != owner::READY {
            let status = owner.0.wait().map_err(failure)?;
            return Err(Exit::Other.because(format!("the second process ended early ({status})")));
        }
        Ok(owner)
    }
}

impl Drop for OwnerProcess {
    fn drop(&mut self) {
        // It holds nothing that needs an orderly end, and a frozen one must not hold this one up.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
