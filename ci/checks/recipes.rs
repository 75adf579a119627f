//! A recipe fails when a name that it gives matches no test.

use std::process::Command;

use crate::{assert_none, files_under, read, repository};

mod sample {
    #[test]
    fn usual() {}

    #[test]
    #[ignore = "an ignored test for the tests of ci/run-tests to choose"]
    fn rare() {}
}

/// Runs `ci/run-tests` on this very program. Gives its output, or its complaint.
fn run_tests(arguments: &str) -> Result<String, String> {
    let mut command = Command::new(repository().join("ci/run-tests"));
    command.arg(std::env::current_exe().unwrap()).arg("--").args(arguments.split(' '));
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

#[test]
fn names_that_match_run_their_tests() {
    for (arguments, result) in [
        ("--test-threads 1 sample::", " 1 passed; 0 failed; 1 ignored"),
        ("--ignored sample::", " 1 passed; 0 failed; 0 ignored"),
        ("--include-ignored sample::usual sample::rare", " 2 passed"),
        ("--include-ignored sample:: --skip sample::rare", " 1 passed"),
        ("--exact recipes::sample::usual", " 1 passed"),
    ] {
        assert!(run_tests(arguments).unwrap().contains(result), "{arguments}");
    }
}

#[test]
fn each_stale_name_fails_and_is_named() {
    for (arguments, complaint) in [
        ("renamed::", "renamed:: names no test"),
        ("sample::usual renamed::", "renamed:: names no test"),
        ("sample::usual --skip renamed::", "--skip renamed:: names no test"),
        ("sample::usual sample::rare", "sample::rare names no test"),
        ("--ignored sample::usual sample::rare", "sample::usual names no test"),
        ("sample::usual --skip sample::", "sample::usual names no test"),
        ("--exact sample::usual", "sample::usual names no test"),
        ("--ignored --skip sample::rare", "no test would run"),
    ] {
        assert!(run_tests(arguments).unwrap_err().contains(complaint), "{arguments}");
    }
}

#[test]
fn no_recipe_goes_around_the_check_of_names() {
    let makefiles = files_under("make").into_iter().chain(["Makefile".into()]).map(read).collect::<String>();
    let commands = makefiles.lines().map(|line| line.split('#').next().unwrap());
    let runs_tests = |line: &&str| line.contains("cargo test") || line.contains("$(CARGO) test");
    let bare = commands.filter(runs_tests).filter(|line| !line.contains("ci/run-tests"));
    assert_none(bare.map(|line| format!("use $(CARGO_TEST) in: {}", line.trim())).collect());
}
