//! The first machine of a measurement between two: a node, and an owner of every workload.

use signal_hook::{
    consts::{SIGINT, SIGTERM},
    iterator::Signals,
};
use tensorwire::{Node, NodeOptions, Peer};

use super::{args::Args, owner};
use crate::{
    failure::{Failure, Result},
    terminal,
};

pub fn serve(args: &Args, listen: &str) -> Result<()> {
    let mut signals =
        Signals::new([SIGINT, SIGTERM]).map_err(|error| Failure::io("handle signals", error))?;
    let mut options = NodeOptions::default().listen(listen).store_bytes(0);
    options.token = args.token.read()?;
    let node = Node::start(&options)?;
    let mut address = node.local_address();
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() {
            [127, 0, 0, 1].into()
        } else {
            std::net::Ipv6Addr::LOCALHOST.into()
        });
    }
    let mut options = args.peer_options(&address.to_string())?;
    options.transports = args.transports.clone();
    let peer = Peer::connect(&options)?;
    args.memory.iter().try_for_each(|&memory| owner::offer(&peer, memory, args.size))?;
    terminal::print([format!("listening on {}", node.local_address())])?;
    signals.forever().next();
    Ok(())
}
