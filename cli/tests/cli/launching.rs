//! `run` with shell scripts as ranks. The Python tests run real programs under it.

use std::{fs, os::unix::process::CommandExt, path::Path, process::Command};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tempfile::TempDir;

use crate::processes::{BINARY, Cluster, Running, isolated, run, wait_until};

/// Leaves a child, and an orphan in a session of its own that ignores SIGTERM. Then it notes all pids.
const FAMILY: &str = r#"
    sleep 600 & child=$!
    orphan=$(trap '' TERM; setsid sleep 600 >/dev/null 2>&1 & echo $!)
    echo $PPID $$ $child $orphan >draft$TENSORWIRE_RANK; mv draft$TENSORWIRE_RANK pids$TENSORWIRE_RANK
"#;

struct Job(TempDir);

impl Job {
    fn new() -> Job {
        Job(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap())
    }

    fn command(&self, options: &str, script: &str) -> Command {
        let mut command = isolated(BINARY);
        command.arg("run").args(options.split(' ')).args(["--", "sh", "-c", script]).current_dir(&self.0);
        command
    }

    fn await_file(&self, name: &str) -> String {
        let path = self.0.path().join(name);
        wait_until("a rank has written its file", || path.exists());
        fs::read_to_string(path).unwrap()
    }

    /// The supervisor comes first.
    fn families(&self, ranks: u32) -> Vec<Pid> {
        let pids: String = (0..ranks).map(|rank| self.await_file(&format!("pids{rank}"))).collect();
        pids.split_whitespace().map(|pid| Pid::from_raw(pid.parse().unwrap()).unwrap()).collect()
    }
}

fn exists(process: &Pid) -> bool {
    Path::new(&format!("/proc/{process}")).exists()
}

fn sorted(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

#[test]
fn ranks_get_their_numbers_and_one_node_and_only_the_first_gets_the_input() {
    let script = format!(
        "echo $TENSORWIRE_RANK of $TENSORWIRE_SIZE $TENSORWIRE_TRANSPORTS $(readlink /proc/$$/fd/0 | cut -c-4); \
         '{BINARY}' ls >/dev/null && echo $TENSORWIRE_ADDRESS $TENSORWIRE_RUN_ID >&2"
    );
    let ended = run(&mut Job::new().command("-n 3 --transports tcp", &script)).succeeds();
    assert_eq!(sorted(&ended.stdout), ["0 of 3 tcp pipe", "1 of 3 tcp /dev", "2 of 3 tcp /dev"]);
    let places = sorted(&ended.stderr);
    assert!(places == [places[0]; 3] && places[0].starts_with("127.0.0.1:"), "{places:?}");
}

#[test]
fn a_named_node_is_used_and_checked_before_any_rank_starts() {
    let (job, cluster) = (Job::new(), Cluster::start());
    let mut command = job.command(&format!("-n 1 --address {}", cluster.address), "echo $TENSORWIRE_ADDRESS");
    assert_eq!(run(&mut command).succeeds().stdout.trim(), cluster.address);
    assert_eq!(run(command.env("TENSORWIRE_TOKEN", "another")).fails(4, "token").stdout, "");
}

#[test]
fn tagged_lines_stay_whole_and_on_their_stream() {
    let script = "printf 'in two '; echo wrong >&2; echo parts; head -c 65537 /dev/zero | tr '\\0' x";
    let ended = run(&mut Job::new().command("-n 2 --tag-output", script)).succeeds();
    let lines = ["in two parts".into(), "x".into(), "x".repeat(65536)];
    let expected: Vec<_> =
        (0..2).flat_map(|rank| lines.clone().map(|line| format!("[{rank}] {line}"))).collect();
    assert!(sorted(&ended.stdout) == expected, "{:.200}", ended.stdout);
    assert_eq!(sorted(&ended.stderr), ["[0] wrong", "[1] wrong"]);
}

#[test]
fn a_failed_rank_is_named_ends_the_rest_and_gives_its_status() {
    for (failure, code, reason) in
        [("exit 42", 42, "exited with 42"), ("kill -9 $$", 137, "was ended by SIGKILL")]
    {
        let job = Job::new();
        let script = format!(
            "{FAMILY} [ $TENSORWIRE_RANK = 1 ] || wait
             until [ -e pids0 -a -e pids2 ]; do sleep 0.01; done; {failure}"
        );
        let ended = run(&mut job.command("-n 3 --grace 0.1", &script));
        assert_eq!((ended.code, ended.stderr), (code, format!("error: rank 1 {reason}\n")));
        assert!(!job.families(3).iter().any(exists));
    }
}

#[test]
fn a_job_that_succeeds_leaves_no_process() {
    let job = Job::new();
    assert_eq!(run(&mut job.command("-n 2 --grace 0.1 --tag-output", FAMILY)).succeeds().stderr, "");
    assert!(!job.families(2).iter().any(exists));
}

#[test]
fn signals_reach_every_rank() {
    let job = Job::new();
    let script = format!(
        "trap 'touch noted$TENSORWIRE_RANK' USR1; trap 'echo saved; exit 0' TERM; {FAMILY} while :; do wait; done"
    );
    let running = Running::start(&mut job.command("-n 2 --grace 60", &script.replace("trap '' TERM;", "")));
    let families = job.families(2);
    running.signal(Signal::USR1);
    assert_eq!([job.await_file("noted0"), job.await_file("noted1")], ["", ""]);
    assert_eq!(running.end(Signal::TERM).succeeds().stdout, "saved\nsaved\n");
    assert!(!families.iter().any(exists));
}

#[test]
fn ranks_that_ignore_sigterm_are_killed_after_the_grace() {
    let job = Job::new();
    let running =
        Running::start(&mut job.command("-n 1 --grace 0.1", &format!("trap '' TERM; {FAMILY} wait")));
    let family = job.families(1);
    running.end(Signal::TERM).fails(137, "rank 0 was ended by SIGKILL");
    assert!(!family.iter().any(exists));
}

#[test]
fn no_process_outlives_a_sigkill_of_the_launcher_its_process_group_or_the_supervisor() {
    for victim in ["launcher", "group", "supervisor"] {
        let job = Job::new();
        let running = Running::start(job.command("-n 2", &format!("{FAMILY} wait")).process_group(0));
        let (families, launcher) = (job.families(2), Pid::from_raw(running.id() as i32).unwrap());
        let below_supervisor = || families.iter().filter(|&&process| process != families[0]);
        assert!(families.iter().all(exists));
        match victim {
            "launcher" => kill_process(launcher, Signal::KILL),
            "group" => kill_process_group(launcher, Signal::KILL),
            _ => kill_process(families[0], Signal::KILL),
        }
        .unwrap();
        // This also waits for the supervisor, which holds the pipes.
        assert_eq!(running.wait().code, 137, "{victim}");
        assert!(!below_supervisor().any(exists), "{victim}");
    }
}

#[test]
fn the_end_of_a_job_without_a_terminal_does_not_hang_up_on_the_script_that_started_it() {
    let script = format!(
        "sleep 600 & kill -STOP $!; '{BINARY}' run -n 1 -- sleep 0.3; cut -d' ' -f3 /proc/$!/stat; kill -KILL $!"
    );
    let ended = run(isolated("setsid").args(["--wait", "sh", "-c", &script])).succeeds();
    assert_eq!(ended.stdout, "T\n");
}

#[test]
fn ctrl_c_on_a_terminal_reaches_each_rank_once() {
    let job = Job::new();
    let rank = "trap 'echo INT >>got$TENSORWIRE_RANK' INT; trap 'exit 0' USR1; \
                echo $PPID >draft$$; mv draft$$ pids$TENSORWIRE_RANK; sleep 600 & while :; do wait; done";
    fs::write(job.0.path().join("rank.sh"), rank).unwrap();
    // `script` gives the launcher a terminal, and types its own input there.
    let session = format!(
        "(until [ -e pids0 -a -e pids1 ]; do sleep 0.01; done; printf '\\003'
          until [ -e got0 -a -e got1 ]; do sleep 0.01; done; kill -USR1 $(cat launcher)) |
         script -qec \"echo \\$\\$ >launcher; exec env --default-signal '{BINARY}' run -n 2 sh rank.sh\" /dev/null"
    );
    run(isolated("sh").args(["-c", &session]).env("SHELL", "/bin/sh").current_dir(&job.0)).succeeds();
    assert_eq!([job.await_file("got0"), job.await_file("got1")], ["INT\n", "INT\n"]);
}

#[test]
fn bad_arguments_are_refused() {
    let launch = |arguments: &str| run(isolated(BINARY).args(arguments.split(' ')));
    launch("run -n 2 -- /no/such/program").fails(127, "cannot start /no/such/program as rank 0");
    launch("run -n 2 -- /dev/null").fails(126, "Permission denied");
    launch("run -n 0 -- true").fails(2, "0 is not in 1..=1024");
    launch("run -n 1025 -- true").fails(2, "1025 is not in 1..=1024");
    launch("run -n 2").fails(2, "PROGRAM");
}
