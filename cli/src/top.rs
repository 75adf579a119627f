//! `tensorwire top`: the nodes, the busiest peers and the oldest ops, drawn again and again.

use std::{
    cmp::Reverse,
    collections::HashMap,
    io::{self, IsTerminal},
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    iterator::Signals,
};
use tensorwire::{Activity, NodeInfo, Peer, PeerId, PeerInfo};

use crate::{
    connection::Connection,
    failure::{Exit, Failure, Result},
    nodes,
    ops::{self, Survey, SurveyArgs},
    terminal, units,
};

/// Every frame asks every peer.
const INTERVAL_MIN: Duration = Duration::from_millis(100);
const PEER_TITLES: [&str; 12] =
    ["PEER", "PROCESS", "STATE", "OFFERS", "OPS", "LINKS", "OUT", "IN", "SENT", "RECEIVED", "OVER", "ROLE"];

#[derive(clap::Args)]
pub struct Args {
    /// The time between two frames
    #[arg(long, value_name = "SECONDS", value_parser = units::parse_seconds, default_value = "2")]
    interval: Duration,
    /// Print one frame, which has totals but no rates, and exit
    #[arg(long)]
    once: bool,
    /// Print one JSON object, and exit
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    survey: SurveyArgs,
    #[command(flatten)]
    connection: Connection,
}

struct Frame {
    nodes: Vec<NodeInfo>,
    survey: Survey,
    taken: Instant,
}

pub fn run(args: &Args) -> Result<()> {
    if args.interval < INTERVAL_MIN {
        return Err(Exit::Usage.because(format!("--interval is below the least, {INTERVAL_MIN:?}")));
    }
    let peer = args.connection.connect()?;
    if args.json {
        return terminal::print_json(&Frame::take(&peer, args)?.to_json());
    }
    if args.once {
        return terminal::print(Frame::take(&peer, args)?.lines(None, usize::MAX));
    }
    let mut signals =
        Signals::new([SIGINT, SIGTERM]).map_err(|error| Failure::io("handle signals", error))?;
    let (interrupt, interrupted) = mpsc::channel();
    thread::Builder::new()
        .spawn(move || signals.forever().next().map(|signal| interrupt.send(signal)))
        .map_err(|error| Failure::io("start a thread", error))?;
    let mut last = None;
    loop {
        let screen = io::stdout().is_terminal().then(terminal::size);
        let lines = match Frame::take(&peer, args) {
            Ok(frame) => {
                let lines = frame.lines(last.as_ref(), screen.map_or(usize::MAX, |(rows, _)| rows));
                last = Some(frame);
                lines
            }
            // The leader may be back by the next frame.
            Err(failure) => vec![terminal::escape(&format!("error: {failure}"))],
        };
        if !terminal::draw(&lines, screen)?
            || interrupted.recv_timeout(args.interval) != Err(RecvTimeoutError::Timeout)
        {
            return Ok(());
        }
    }
}

/// Sent, and received.
fn totals(activity: &Activity) -> [u64; 2] {
    activity
        .traffic
        .iter()
        .fold([0; 2], |[out, into], moved| [out.saturating_add(moved.1), into.saturating_add(moved.2)])
}

impl Frame {
    fn take(peer: &Peer, args: &Args) -> Result<Self> {
        let taken = Instant::now();
        Ok(Self { survey: Survey::take(peer, &args.survey)?, nodes: peer.nodes()?, taken })
    }

    fn totals(&self) -> HashMap<PeerId, [u64; 2]> {
        self.survey.peers.iter().filter_map(|peer| Some((peer.id, totals(peer.activity.as_ref()?)))).collect()
    }

    /// The three tables share `height`. Peers that do not answer come first, then the busiest.
    fn lines(&self, last: Option<&Frame>, height: usize) -> Vec<String> {
        let (before, now) = (last.map(Frame::totals).unwrap_or_default(), self.totals());
        let elapsed = last.map_or(Duration::MAX, |last| self.taken - last.taken);
        let moved = |peer: &PeerInfo| {
            let (before, now) = (before.get(&peer.id)?, now.get(&peer.id)?);
            Some([0, 1].map(|way| now[way].saturating_sub(before[way])))
        };
        let mut peers: Vec<_> = self.survey.peers.iter().map(|peer| (peer, moved(peer))).collect();
        peers.sort_by_key(|(peer, moved)| {
            (peer.activity.is_some(), Reverse(moved.map_or(0, |[out, into]| out.saturating_add(into))))
        });
        let (ops, silent) = (self.survey.ops(), peers.len() - now.len());
        let running: u64 = peers.iter().flat_map(|peer| &peer.0.activity).map(|said| said.op_count).sum();
        let summary = format!(
            "{}, {} ({silent} not answering), {}, {} in flight",
            units::count(self.nodes.len(), "node"),
            units::count(peers.len(), "peer"),
            units::count(self.nodes.iter().map(|node| node.keys as usize).sum(), "key"),
            units::count(running as usize, "op"),
        );
        // The summary, three gaps, three lines of titles, and the cursor's line.
        let room = height.saturating_sub(8);
        let node_rows = self.nodes.len().min(room / 4);
        let op_rows =
            ops.len().min((room - node_rows).saturating_sub(peers.len()).max((room - node_rows) / 2));
        let peer_rows = peers.iter().take(room - node_rows - op_rows);
        let tables = [
            terminal::table(nodes::TITLES, self.nodes.iter().take(node_rows).cloned().map(nodes::to_row)),
            terminal::table(PEER_TITLES, peer_rows.map(|&(peer, moved)| peer_row(peer, moved, elapsed))),
            terminal::table(
                ops::TITLES,
                ops.iter().take(op_rows).map(|(peer, op)| self.survey.row(peer, op)),
            ),
        ];
        [summary]
            .into_iter()
            .chain(tables.into_iter().flat_map(|table| [String::new()].into_iter().chain(table)))
            .collect()
    }

    fn to_json(&self) -> Value {
        json!({
            "nodes": Value::from_iter(self.nodes.iter().map(nodes::to_json)),
            "peers": Value::from_iter(self.survey.peers.iter().map(peer_json)),
            "ops": Value::from_iter(self.survey.ops().into_iter().map(|(peer, op)| ops::to_json(peer, op))),
        })
    }
}

fn peer_row(peer: &PeerInfo, moved: Option<[u64; 2]>, elapsed: Duration) -> [String; 12] {
    let said = |cell: &dyn Fn(&Activity) -> String| peer.activity.as_ref().map_or("-".into(), cell);
    let rate = |way: usize| moved.map_or("-".into(), |moved| units::rate(moved[way], elapsed));
    let used = |said: &Activity| {
        let used = said.traffic.iter().filter(|moved| moved.1 > 0 || moved.2 > 0);
        used.map(|moved| moved.0.name()).collect::<Vec<_>>().join(",")
    };
    let groups = peer.activity.iter().flat_map(|said| &said.groups);
    let memberships =
        groups.map(|member| format!("rank {} of {} in {}", member.rank, member.size, member.group));
    [
        peer.id.to_string(),
        ops::process(peer),
        ops::state(peer).into(),
        said(&|said| said.offers.to_string()),
        said(&|said| said.op_count.to_string()),
        said(&|said| said.links.to_string()),
        rate(0),
        rate(1),
        said(&|said| units::size(totals(said)[0])),
        said(&|said| units::size(totals(said)[1])),
        said(&used),
        peer.is_store.then(|| "store".into()).into_iter().chain(memberships).collect::<Vec<_>>().join(", "),
    ]
}

fn peer_json(peer: &PeerInfo) -> Value {
    let said = peer.activity.as_ref();
    let traffic = |said: &Activity| {
        let entry = |&(transport, sent, received): &(tensorwire::Transport, u64, u64)| {
            (transport.name(), json!({ "sent_bytes": sent, "received_bytes": received }))
        };
        Value::from_iter(said.traffic.iter().map(entry))
    };
    let groups = |said: &Activity| {
        Value::from_iter(
            said.groups
                .iter()
                .map(|member| json!({ "name": member.group, "rank": member.rank, "size": member.size })),
        )
    };
    json!({
        "id": peer.id.to_string(),
        "host": peer.host,
        "pid": peer.pid,
        "program": peer.program,
        "store": peer.is_store,
        "state": ops::state(peer),
        "offers": said.map(|said| said.offers),
        "ops": said.map(|said| said.op_count),
        "links": said.map(|said| said.links),
        "transports": said.map(traffic),
        "groups": said.map(groups),
    })
}
