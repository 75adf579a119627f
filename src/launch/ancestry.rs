//! This process, those that started it and its siblings, as far as `/proc` shows them.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::time::{Duration, Instant};

/// Wrappers between a rank and its launcher are few.
const ANCESTORS_MAX: usize = 32;
/// How long after one of its ranks a launcher may start the last on the same machine.
const START_SPREAD: Duration = Duration::from_secs(5);
const RECOUNT_PAUSE: Duration = Duration::from_millis(50);

#[derive(Debug, Default)]
pub(super) struct Process {
    /// Tells this process from every other since the machine started.
    pub id: String,
    pub arguments: Vec<String>,
    /// An ancestor's variables are those that it was started with, and none if it is another user's.
    pub variables: HashMap<String, String>,
}

impl Process {
    /// A variable's value, without surrounding space. An empty one counts as unset.
    pub fn variable(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
    }
}

/// This process, its parent, and so on.
pub(super) fn lineage() -> Vec<Process> {
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    let variables = std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect();
    let (mut next, started) = stat("self").unzip();
    let id = format!("{}@{}", std::process::id(), started.unwrap_or_default());
    let mut lineage = vec![Process { id, arguments: Vec::new(), variables }];
    while let Some(pid) = next.take().filter(|_| lineage.len() <= ANCESTORS_MAX)
        && let Some((parent, started)) = stat(&pid)
    {
        let pair = |entry: &String| entry.split_once('=').map(|(name, value)| (name.into(), value.into()));
        let variables = strings(&pid, "environ").iter().filter_map(pair).collect();
        let arguments = strings(&pid, "cmdline");
        lineage.push(Process { id: format!("{pid}@{started}"), arguments, variables });
        next = Some(parent);
    }
    lineage
}

/// How many processes, from the first of `lineage` up, have these variables as the first has them.
pub(super) fn depth(lineage: &[Process], names: &[&str]) -> usize {
    let same =
        |process: &&Process| names.iter().all(|name| process.variable(name) == lineage[0].variable(name));
    lineage.iter().take_while(same).count()
}

/// Whether `launcher` has, or soon gets, children with `size` different values of the variable `rank`.
pub(super) fn has_started(launcher: &Process, size: u32, rank: &str) -> bool {
    let (launcher, entry) = (launcher.id.split('@').next(), format!("{rank}="));
    let (mut ranks, started) = (HashSet::new(), Instant::now());
    loop {
        let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
        let children = processes
            .filter_map(|process| process.file_name().into_string().ok())
            .filter(|pid| stat(pid).is_some_and(|(parent, _)| Some(parent.as_str()) == launcher));
        let variables = children.flat_map(|pid| strings(&pid, "environ"));
        ranks.extend(variables.filter(|pair| pair.starts_with(&entry)));
        if ranks.len() >= size as usize || started.elapsed() >= START_SPREAD {
            return ranks.len() >= size as usize;
        }
        std::thread::sleep(RECOUNT_PAUSE);
    }
}

/// A process's parent and its start time.
fn stat(pid: &str) -> Option<(String, String)> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The name comes first, and may hold any bytes.
    let mut fields = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?.split_whitespace();
    Some((fields.nth(1)?.into(), fields.nth(17)?.into()))
}

fn strings(pid: &str, file: &str) -> Vec<String> {
    let bytes = fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
    bytes.split(|&byte| byte == 0).map(|entry| String::from_utf8_lossy(entry).into_owned()).collect()
}
