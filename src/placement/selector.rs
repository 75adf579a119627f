//! Conditions on labels, in the syntax of Kubernetes.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::Labels;
use super::syntax::{Scanner, joined, spelled};
use crate::error::{Error, Result};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
enum Operator {
    In(BTreeSet<String>),
    NotIn(BTreeSet<String>),
    Exists,
    DoesNotExist,
    Above(i64),
    Below(i64),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Term {
    key: String,
    operator: Operator,
}

impl Term {
    pub fn matches(&self, labels: &Labels) -> bool {
        let value = labels.get(&self.key);
        let number = || value?.parse::<i64>().ok();
        match &self.operator {
            Operator::In(values) => value.is_some_and(|value| values.contains(value)),
            Operator::NotIn(values) => value.is_none_or(|value| !values.contains(value)),
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
            Operator::Above(bound) => number().is_some_and(|number| number > *bound),
            Operator::Below(bound) => number().is_some_and(|number| number < *bound),
        }
    }

    fn parse(scanner: &mut Scanner<'_>) -> Result<Self> {
        let negated = scanner.eat("!");
        let key = scanner.key("a label key")?;
        let operator = if negated {
            Operator::DoesNotExist
        } else if scanner.ends_item() {
            Operator::Exists
        } else if scanner.eat("==") || scanner.eat("=") {
            Operator::In([scanner.value()?].into())
        } else if scanner.eat("!=") {
            Operator::NotIn([scanner.value()?].into())
        } else if scanner.eat(">") {
            Operator::Above(scanner.word("an integer", |word| word.parse().ok())?)
        } else if scanner.eat("<") {
            Operator::Below(scanner.word("an integer", |word| word.parse().ok())?)
        } else {
            let known = |word| ["in", "notin"].contains(&word).then_some(word);
            match scanner.word("one of = == != in notin > <", known)? {
                "in" => Operator::In(parse_values(scanner)?),
                _ => Operator::NotIn(parse_values(scanner)?),
            }
        };
        Ok(Self { key, operator })
    }
}

fn parse_values(scanner: &mut Scanner<'_>) -> Result<BTreeSet<String>> {
    scanner.expect("(")?;
    if scanner.sees(")") {
        return Err(scanner.expected("at least one value"));
    }
    let mut values = BTreeSet::from([scanner.value()?]);
    while scanner.eat(",") {
        values.insert(scanner.value()?);
    }
    if scanner.eat(")") { Ok(values) } else { Err(scanner.expected("\",\" or \")\"")) }
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = &self.key;
        let (values, symbol, word) = match &self.operator {
            Operator::In(values) => (values, "=", "in"),
            Operator::NotIn(values) => (values, "!=", "notin"),
            Operator::Exists => return write!(f, "{key}"),
            Operator::DoesNotExist => return write!(f, "!{key}"),
            Operator::Above(bound) => return write!(f, "{key}>{bound}"),
            Operator::Below(bound) => return write!(f, "{key}<{bound}"),
        };
        let list = joined(values.iter().map(|value| spelled(value)));
        if values.len() == 1 { write!(f, "{key}{symbol}{list}") } else { write!(f, "{key} {word} ({list})") }
    }
}

/// Conditions on a node's labels, all of which must hold. The default has none, and matches every node.
///
/// It is parsed from terms with commas between them: `key=value`, `key!=value`, `key in (a,b)`,
/// `key notin (a,b)`, `key`, `!key`, `key>1` and `key<1`. `!=` and `notin` also match where the key is absent.
///
/// ```
/// let selector: tensorwire::Selector = "gpu in (A100,H100), !spot".parse()?;
/// assert!(selector.matches(&"gpu=H100,zone=a".parse()?));
/// # Ok::<(), tensorwire::Error>(())
/// ```
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Selector(pub(super) Vec<Term>);

impl Selector {
    /// Whether every term holds.
    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|term| term.matches(labels))
    }

    /// Whether it has no terms.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// The selector with the terms of all.
impl FromIterator<Selector> for Selector {
    fn from_iter<I: IntoIterator<Item = Selector>>(selectors: I) -> Self {
        Self(selectors.into_iter().flat_map(|selector| selector.0).collect())
    }
}

impl FromStr for Selector {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Scanner::list("selector", text, Term::parse).map(Self)
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&joined(self.0.iter().map(Term::to_string)))
    }
}
