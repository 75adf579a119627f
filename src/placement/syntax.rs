//! The words that selectors, labels and resources are written in, and errors that point into them.

use std::fmt;

use crate::error::{Error, Result, ensure, error};
use crate::limits::SELECTOR_BYTES_MAX;

/// Characters on each side of a fault that its message shows.
const CHARS_SHOWN: usize = 60;

fn is_key_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || "-_./".contains(c)
}

fn is_word_char(c: char) -> bool {
    c.is_alphanumeric() || "-_./:+@".contains(c)
}

pub(super) fn check_key(what: &str, key: &str) -> Result<()> {
    ensure!(
        !key.is_empty() && key.chars().all(is_key_char),
        InvalidArgument,
        "{what} {key:?} must consist of ASCII letters, digits and the characters - _ . /"
    );
    Ok(())
}

/// A value as [`Scanner::value`] reads it.
pub(super) fn spelled(value: &str) -> String {
    if !value.is_empty() && value.chars().all(is_word_char) {
        return value.to_owned();
    }
    format!("\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\""))
}

/// The items with commas between them.
pub(super) fn joined(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(",")
}

/// A cursor that always stands after white space.
#[derive(Clone, Copy)]
pub(super) struct Scanner<'a> {
    what: &'static str,
    text: &'a str,
    rest: &'a str,
}

impl<'a> Scanner<'a> {
    /// Reads all of a text: no item, or items with commas between them.
    pub fn list<T>(
        what: &'static str,
        text: &'a str,
        item: impl Fn(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        ensure!(
            text.len() <= SELECTOR_BYTES_MAX,
            LimitExceeded,
            "{} bytes of {what} are over the limit of {SELECTOR_BYTES_MAX}",
            text.len()
        );
        let (mut scanner, mut items) = (Self { what, text, rest: text.trim_start() }, Vec::new());
        while !scanner.rest.is_empty() {
            if !items.is_empty() && !scanner.eat(",") {
                return Err(scanner.expected("\",\" or the end"));
            }
            items.push(item(&mut scanner)?);
        }
        Ok(items)
    }

    pub fn ends_item(&self) -> bool {
        self.rest.is_empty() || self.rest.starts_with(',')
    }

    pub fn sees(&self, symbol: &str) -> bool {
        self.rest.starts_with(symbol)
    }

    pub fn eat(&mut self, symbol: &str) -> bool {
        self.rest.strip_prefix(symbol).map(|rest| self.rest = rest.trim_start()).is_some()
    }

    pub fn expect(&mut self, symbol: &str) -> Result<()> {
        if self.eat(symbol) { Ok(()) } else { Err(self.expected(format_args!("{symbol:?}"))) }
    }

    fn take_while(&mut self, belongs: fn(char) -> bool) -> &'a str {
        let (taken, rest) = self.rest.split_at(self.rest.find(|c| !belongs(c)).unwrap_or(self.rest.len()));
        self.rest = rest.trim_start();
        taken
    }

    /// The next word, if `read` accepts it.
    pub fn word<T>(&mut self, expected: &str, read: impl Fn(&'a str) -> Option<T>) -> Result<T> {
        let start = *self;
        read(self.take_while(is_word_char)).ok_or_else(|| start.expected(expected))
    }

    pub fn key(&mut self, expected: &str) -> Result<String> {
        let key = self.take_while(is_key_char);
        if key.is_empty() { Err(self.expected(expected)) } else { Ok(key.to_owned()) }
    }

    /// A word, which may be empty, or text in double quotes with `\` before each `"` and `\`.
    pub fn value(&mut self) -> Result<String> {
        let Some(quoted) = self.rest.strip_prefix('"') else {
            return Ok(self.take_while(is_word_char).to_owned());
        };
        let (mut value, mut chars) = (String::new(), quoted.chars());
        while let Some(c) = chars.next() {
            if c == '"' {
                self.rest = chars.as_str().trim_start();
                return Ok(value);
            }
            value.extend(if c == '\\' { chars.next() } else { Some(c) });
        }
        self.rest = "";
        Err(self.expected("a closing quote"))
    }

    /// Positions count characters from 0.
    pub fn expected(&self, expected: impl fmt::Display) -> Error {
        let position = self.text[..self.text.len() - self.rest.len()].chars().count();
        let first = position.saturating_sub(CHARS_SHOWN);
        let shown: String = self.text.chars().skip(first).take(position - first + CHARS_SHOWN).collect();
        let before = if first > 0 { "..." } else { "" };
        let after = if self.rest.chars().nth(CHARS_SHOWN).is_some() { "..." } else { "" };
        let word: String = self.rest.chars().take_while(|&c| is_word_char(c)).take(CHARS_SHOWN).collect();
        let found = match self.rest.chars().next() {
            None => "the end".to_owned(),
            Some(symbol) if word.is_empty() => format!("{:?}", symbol.to_string()),
            Some(_) => format!("{word:?}"),
        };
        error!(
            InvalidArgument,
            "in the {} {before}{shown:?}{after} at position {position}: expected {expected}, found {found}",
            self.what
        )
    }
}
