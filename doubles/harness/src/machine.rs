//! The environment that puts processes on the doubles, and the log that they share.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use tempfile::NamedTempFile;

/// Where the doubles are. The first call brings them up to date.
pub fn folder() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
        let mut make = Command::new("make");
        make.args(["-s", "doubles-folder"])
            .current_dir(root)
            .env_remove("MAKEFLAGS")
            .stderr(Stdio::inherit());
        let output = make.output().expect("cannot run make");
        assert!(output.status.success(), "`make doubles` failed");
        String::from_utf8(output.stdout).unwrap().trim().into()
    })
}

/// The settings and the log of one test's processes.
pub struct Machine {
    libraries: PathBuf,
    log: NamedTempFile,
    variables: BTreeMap<String, OsString>,
}

impl Default for Machine {
    fn default() -> Self {
        Self::new()
    }
}

impl Machine {
    /// A process on it must not exit with a communicator alive or a group open.
    pub fn new() -> Self {
        let (libraries, log) = (folder().to_owned(), NamedTempFile::new().unwrap());
        Self { libraries, log, variables: BTreeMap::new() }.set("DOUBLES_LEAKS", "comms,groups")
    }

    /// Uses libraries that lack every optional function.
    pub fn old(self) -> Self {
        Self { libraries: folder().join("old"), ..self }
    }

    pub fn set(mut self, name: &str, value: impl Into<OsString>) -> Self {
        self.variables.insert(name.to_owned(), value.into());
        self
    }

    pub fn allow_leaks(self) -> Self {
        self.set("DOUBLES_LEAKS", "")
    }

    /// Puts a process, and those that it starts, on this machine.
    pub fn configure(&self, command: &mut Command) {
        let mut search = self.libraries.clone().into_os_string();
        search.extend(
            std::env::var_os("LD_LIBRARY_PATH").iter().flat_map(|rest| [":".as_ref(), rest.as_os_str()]),
        );
        command.env_remove("CUDA_VISIBLE_DEVICES").env_remove("ASCEND_RT_VISIBLE_DEVICES");
        command.env("LD_LIBRARY_PATH", search).env("DOUBLES_LOG", self.log.path()).envs(&self.variables);
    }

    /// What has been reported of a kind: `violation`, `deadlock` or `stall`.
    pub fn reports(&self, kind: &str) -> Vec<String> {
        read_log(self.log.path(), kind)
    }

    #[track_caller]
    pub fn assert_clean(&self) {
        let found = [self.reports("violation"), self.reports("deadlock")].concat();
        assert!(found.is_empty(), "the doubles report:\n{}", found.join("\n"));
    }

    /// The sum of a counter over the processes that have exited.
    pub fn total(&self, counter: &str) -> u64 {
        let value = |pair: &str| pair.strip_prefix(counter)?.strip_prefix('=')?.parse::<u64>().ok();
        self.reports("counters").iter().flat_map(|line| line.split(' ')).filter_map(value).sum()
    }
}

/// [`Machine::reports`], for a process on the machine.
pub fn reports(kind: &str) -> Vec<String> {
    read_log(std::env::var_os("DOUBLES_LOG").expect("this process is on no Machine").as_ref(), kind)
}

fn read_log(path: &Path, kind: &str) -> Vec<String> {
    let text = |line: &str| Some(line.strip_prefix(kind)?.trim_start().split_once(' ')?.1.to_owned());
    std::fs::read_to_string(path).unwrap().lines().filter_map(text).collect()
}
