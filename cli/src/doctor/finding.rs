//! One line of the report of `doctor`: whether a device, a transport or the node is usable.

use serde::Serialize;

use crate::{
    failure::{Exit, Failure},
    terminal,
};

#[derive(Serialize)]
pub struct Finding {
    pub name: &'static str,
    pub usable: bool,
    /// What was seen, or why it is unusable and what to do.
    pub detail: String,
    /// What limits it, and the remedy.
    pub notes: Vec<String>,
    /// Set where the finding makes the command fail.
    #[serde(skip)]
    pub exit: Option<Exit>,
}

impl Finding {
    pub fn usable(name: &'static str, detail: String, notes: Vec<String>) -> Finding {
        Finding { name, usable: true, detail, notes, exit: None }
    }

    pub fn unusable(name: &'static str, failure: &Failure, is_fatal: bool) -> Finding {
        let exit = is_fatal.then_some(failure.exit);
        Finding { name, usable: false, detail: failure.to_string(), notes: vec![], exit }
    }

    pub fn lines(&self) -> impl Iterator<Item = String> {
        let verdict = match (self.usable, self.exit) {
            (true, _) => "usable",
            (false, None) => "unavailable",
            (false, Some(_)) => "FAILED",
        };
        let first = format!("{:10}{verdict:13}{}", self.name, self.detail);
        let notes = self.notes.iter().map(|note| format!("{:23}note: {note}", ""));
        [first].into_iter().chain(notes).map(|line| terminal::escape(&line))
    }
}
