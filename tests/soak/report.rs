//! The figures of a soak, and the verdict on them.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Write;
use std::sync::atomic::Ordering::SeqCst;

use super::conductor::Harm;
use super::ledger::{KINDS, Ledger, Verb};
use crate::harness::*;

/// What a process holds.
#[derive(Debug, Clone, Copy)]
pub struct Usage {
    descriptors: usize,
    threads: usize,
    /// Resident, and its own.
    private_bytes: usize,
    /// Mapped, whether or not it has touched it.
    shared_bytes: usize,
}

impl Usage {
    pub fn of(pid: u32) -> Self {
        let count = |folder| std::fs::read_dir(format!("/proc/{pid}/{folder}")).unwrap().count();
        let private = procfs::status(format!("/proc/{pid}"), "RssAnon").unwrap();
        let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
        let len_bytes = |line: &str| {
            let mut bounds = line.split([' ', '-']).map(|hex| usize::from_str_radix(hex, 16).unwrap());
            let start = bounds.next().unwrap();
            bounds.next().unwrap() - start
        };
        Self {
            descriptors: count("fd"),
            threads: count("task"),
            private_bytes: private.trim_end_matches(" kB").parse::<usize>().unwrap() * KIB,
            shared_bytes: maps.lines().filter(|line| line.contains("/memfd:")).map(len_bytes).sum(),
        }
    }

    /// The slack is for what is made on first use: a few links with their mappings, and copy threads.
    fn is_within_slack_of(self, early: Self) -> bool {
        let threads = std::thread::available_parallelism().map_or(8, usize::from).min(8);
        self.descriptors <= early.descriptors + 24
            && self.threads <= early.threads + threads
            && self.private_bytes <= early.private_bytes + 16 * MIB
            && self.shared_bytes <= early.shared_bytes + 96 * MIB
    }
}

pub struct Report {
    started: Instant,
    faults: BTreeMap<String, [u64; 3]>,
    last_faults: VecDeque<String>,
    /// The first and the latest.
    usage: BTreeMap<String, [Usage; 2]>,
}

fn counts(ledger: &Ledger, verb: Verb) -> [u64; KINDS.len() + 1] {
    ledger.counts[verb as usize].each_ref().map(|count| count.load(SeqCst))
}

/// Those that succeeded, and all.
fn totals(ledger: &Ledger) -> (u64, u64) {
    let rows = || Verb::ALL.iter().map(|&verb| counts(ledger, verb));
    (rows().map(|row| row[0]).sum(), rows().flatten().sum())
}

fn row(title: impl std::fmt::Display, cells: impl IntoIterator<Item = String>, width: usize) -> String {
    cells.into_iter().fold(format!("{:<12}", title.to_string()), |mut line, cell| {
        write!(line, "{cell:>width$}").unwrap();
        line
    })
}

impl Report {
    pub fn new() -> Self {
        let (faults, last_faults, usage) = Default::default();
        Self { started: Instant::now(), faults, last_faults, usage }
    }

    pub fn count_fault(&mut self, class: String, name: String, harm: Harm, time: Duration) {
        self.faults.entry(class).or_default()[harm as usize] += 1;
        self.last_faults
            .push_back(format!("at {:.2?}: {harm:?} {name} for {time:?}", self.started.elapsed()));
        self.last_faults.drain(..self.last_faults.len().saturating_sub(10));
    }

    pub fn record_usage(&mut self, name: String, usage: Usage) {
        self.usage.entry(name).or_insert([usage; 2])[1] = usage;
    }

    pub fn last_faults(&self) -> impl Iterator<Item = String> {
        self.last_faults.iter().cloned()
    }

    pub fn progress(&self, ledger: &Ledger) -> String {
        let (faults, (succeeded, all)) = (self.faults.values().flatten().sum::<u64>(), totals(ledger));
        let [shm, tcp] = ledger.checked_bytes.each_ref().map(|bytes| bytes.load(SeqCst) as f64 / 1e9);
        format!(
            "after {} s: {faults} faults, {succeeded} of {all} ops succeeded, {shm:.2} GB checked over shm and {tcp:.2} GB over tcp",
            self.started.elapsed().as_secs()
        )
    }

    pub fn lines(&self, ledger: &Ledger) -> Vec<String> {
        let mut lines = vec![self.progress(ledger), String::new()];
        lines.push(row("faults", ["killed", "paused", "frozen"].map(String::from), 8));
        lines.extend(self.faults.iter().map(|(class, counts)| row(class, counts.map(|n| n.to_string()), 8)));
        let outcomes = ["Ok".into()].into_iter().chain(KINDS.map(|kind| format!("{kind:?}")));
        lines.extend([String::new(), row("ops", outcomes, 14)]);
        for &verb in Verb::ALL {
            lines.push(row(
                format!("{verb:?}").to_lowercase(),
                counts(ledger, verb).map(|n| n.to_string()),
                14,
            ));
        }
        let titles = ["descriptors", "threads", "private MiB", "shared MiB"].map(String::from);
        lines.extend([String::new(), row("early, late", titles, 16)]);
        for (name, [early, late]) in &self.usage {
            let mib =
                |early, late| format!("{:.1}, {:.1}", early as f64 / MIB as f64, late as f64 / MIB as f64);
            let cells = [
                format!("{}, {}", early.descriptors, late.descriptors),
                format!("{}, {}", early.threads, late.threads),
                mib(early.private_bytes, late.private_bytes),
                mib(early.shared_bytes, late.shared_bytes),
            ];
            lines.push(row(name, cells, 16));
        }
        lines
    }

    pub fn judge(&self, ledger: &Ledger, time: Duration) {
        for (name, [early, late]) in &self.usage {
            assert!(late.is_within_slack_of(*early), "{name} has grown from {early:?} to {late:?}");
        }
        let (succeeded, all) = totals(ledger);
        assert!(succeeded * 2 > all, "only {succeeded} of {all} ops succeeded");
        for &verb in Verb::ALL.iter().filter(|&&verb| verb != Verb::Close) {
            let succeeded = counts(ledger, verb)[0];
            assert!(succeeded > time.as_secs() / 20, "{verb:?} succeeded only {succeeded} times");
        }
        for (transport, bytes) in ["shm", "tcp"].iter().zip(&ledger.checked_bytes) {
            let bytes = bytes.load(SeqCst);
            assert!(bytes > time.as_secs() * MIB as u64, "only {bytes} bytes came over {transport}");
        }
    }
}
