//! `tensorwire ops`: lists the ops in flight of every peer, and whom each waits for.

use std::{cmp::Reverse, collections::HashMap, time::Duration};

use serde_json::{Value, json};
use tensorwire::{OpInfo, Peer, PeerId, PeerInfo};

use crate::{connection::Connection, failure::Result, terminal, units};

pub const TITLES: [&str; 6] = ["AGE", "PEER", "PROCESS", "OP", "ON", "WAITS FOR"];
/// Peers that a row names.
const NAMED_MAX: usize = 4;

#[derive(clap::Args)]
pub struct Args {
    /// Only ops that have run at least this long
    #[arg(long, value_name = "SECONDS", value_parser = units::parse_seconds, default_value = "0")]
    older_than: Duration,
    /// Print one JSON array
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    survey: SurveyArgs,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Args)]
pub struct SurveyArgs {
    /// How long to wait for peers to answer
    #[arg(long, value_name = "SECONDS", value_parser = units::parse_seconds, default_value = "2")]
    timeout: Duration,
}

/// What all other peers have said.
pub struct Survey {
    pub peers: Vec<PeerInfo>,
    positions: HashMap<PeerId, usize>,
}

impl Survey {
    pub fn take(peer: &Peer, args: &SurveyArgs) -> Result<Self> {
        let mut peers = peer.survey(args.timeout)?;
        peers.retain(|other| other.id != peer.id());
        let positions = peers.iter().enumerate().map(|(position, peer)| (peer.id, position)).collect();
        Ok(Self { peers, positions })
    }

    /// Oldest first.
    pub fn ops(&self) -> Vec<(&PeerInfo, &OpInfo)> {
        let answers = self.peers.iter().filter_map(|peer| Some((peer, peer.activity.as_ref()?)));
        let mut ops: Vec<_> =
            answers.flat_map(|(peer, said)| said.ops.iter().map(move |op| (peer, op))).collect();
        ops.sort_by_key(|(_, op)| Reverse(op.age));
        ops
    }

    pub fn row(&self, peer: &PeerInfo, op: &OpInfo) -> [String; 6] {
        let on = match (&op.key, &op.group) {
            (Some(key), _) if op.keys_left > 1 => format!("{key} and {} more", op.keys_left - 1),
            (Some(key), _) => key.clone(),
            (None, Some(group)) => {
                let tag = op.tag.map(|tag| format!(", tag {tag}"));
                let member =
                    peer.activity.iter().flat_map(|said| &said.groups).find(|member| member.group == *group);
                let rank = member.map(|member| format!(" as rank {}", member.rank));
                format!("{group}{}{}", rank.unwrap_or_default(), tag.unwrap_or_default())
            }
            (None, None) => String::new(),
        };
        let name = |(position, id): (usize, &PeerId)| {
            let who = op.ranks.get(position).map_or_else(|| id.to_string(), u32::to_string);
            match self.positions.get(id).map(|&position| &self.peers[position]) {
                Some(other) if other.activity.is_some() => format!(" {who} ({})", process(other)),
                Some(other) => format!(" {who} ({}, {})", process(other), state(other)),
                None => format!(" {who} (not connected)"),
            }
        };
        let mut named: Vec<_> = op.peers.iter().enumerate().take(NAMED_MAX).map(name).collect();
        named.extend((op.peers.len() > NAMED_MAX).then(|| " and more".into()));
        let (age, awaited) =
            (format!("{:.1}s", op.age.as_secs_f64()), format!("{}{}", op.waits_for, named.join(",")));
        [age, peer.id.to_string(), process(peer), op.verb.clone(), on, awaited]
    }
}

pub fn process(peer: &PeerInfo) -> String {
    format!("{}[{}] on {}", peer.program, peer.pid, peer.host)
}

pub fn state(peer: &PeerInfo) -> &'static str {
    match (&peer.activity, peer.has_lease) {
        (Some(_), _) => "ok",
        (None, true) => "silent",
        (None, false) => "no lease",
    }
}

pub fn to_json(peer: &PeerInfo, op: &OpInfo) -> Value {
    json!({
        "peer": peer.id.to_string(),
        "host": peer.host,
        "pid": peer.pid,
        "verb": op.verb,
        "age": op.age.as_secs_f64(),
        "key": op.key,
        "keys_left": op.keys_left,
        "group": op.group,
        "tag": op.tag,
        "waits_for": op.waits_for.name(),
        "peers": Value::from_iter(op.peers.iter().map(PeerId::to_string)),
        "ranks": op.ranks,
    })
}

pub fn run(args: &Args) -> Result<()> {
    let survey = Survey::take(&args.connection.connect()?, &args.survey)?;
    for peer in &survey.peers {
        let name = format!("peer {} ({})", peer.id, process(peer));
        match &peer.activity {
            None => terminal::remark("warning", format_args!("{name} does not answer: {}", state(peer))),
            Some(said) if said.op_count > said.ops.len() as u64 => {
                let (all, shown) = (said.op_count, said.ops.len());
                terminal::remark("note", format_args!("{name} runs {all} ops; these are its oldest {shown}"));
            }
            Some(_) => {}
        }
    }
    let ops = survey.ops().into_iter().filter(|(_, op)| op.age >= args.older_than);
    if args.json {
        return terminal::print_json(&ops.map(|(peer, op)| to_json(peer, op)).collect());
    }
    terminal::print_table(TITLES, ops.map(|(peer, op)| survey.row(peer, op)))
}
