//! Named amounts: what a node has, and what a reservation takes of it.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::syntax::{Scanner, check_key, joined};
use crate::error::{Error, Result, ensure};
use crate::limits::{RESOURCE_NAME_BYTES_MAX, RESOURCES_MAX};

/// Amounts are whole numbers of these parts of 1, so that ten tenths fit and releases leave no residue.
const PARTS: f64 = 1e4;
const AMOUNTS: std::ops::RangeInclusive<f64> = 1e-4..=1e14;

/// Amounts by name, parsed from text such as `cpu=4,gpu=0.5`. They are exact to four decimal places.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources(BTreeMap<String, u64>);

impl Resources {
    /// Names are spelled like label keys, and do not repeat. An amount is 0, or from 0.0001 to 10^14.
    pub fn new<K: Into<String>>(pairs: impl IntoIterator<Item = (K, f64)>) -> Result<Self> {
        let mut resources = BTreeMap::new();
        for (name, amount) in pairs {
            let name: String = name.into();
            check_key("the resource name", &name)?;
            ensure!(
                amount == 0.0 || AMOUNTS.contains(&amount),
                InvalidArgument,
                "the amount of {name:?} is {amount:?}; it must be 0, or from 0.0001 to 1e14"
            );
            ensure!(!resources.contains_key(&name), InvalidArgument, "resource {name:?} is given twice");
            ensure!(
                resources.len() < RESOURCES_MAX && name.len() <= RESOURCE_NAME_BYTES_MAX,
                LimitExceeded,
                "resource {name:?} is over the limit of {RESOURCES_MAX} resources, or {RESOURCE_NAME_BYTES_MAX} bytes in a name"
            );
            resources.insert(name, (amount * PARTS).round() as u64);
        }
        Ok(Self(resources))
    }

    /// One amount; 0 for a name that it does not have.
    pub fn get(&self, name: &str) -> f64 {
        self.parts(name) as f64 / PARTS
    }

    /// Names and amounts, sorted by name.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, f64)> {
        self.0.iter().map(|(name, &parts)| (name.as_str(), parts as f64 / PARTS))
    }

    /// Whether it names no resource.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn parts(&self, name: &str) -> u64 {
        self.0.get(name).copied().unwrap_or(0)
    }

    /// How many times `slot` fits into what `taken` leaves of these.
    pub(super) fn room_for(&self, slot: &Self, taken: &Self) -> u64 {
        let fits = |(name, &parts): (&String, &u64)| {
            self.parts(name).saturating_sub(taken.parts(name)).checked_div(parts)
        };
        slot.0.iter().filter_map(fits).min().unwrap_or(u64::MAX)
    }

    /// What `taken` leaves of these, for the names in `names`.
    pub(super) fn left(&self, taken: &Self, names: &Self) -> Self {
        let left = |name: &String| (name.clone(), self.parts(name).saturating_sub(taken.parts(name)));
        Self(names.0.keys().map(left).collect())
    }

    /// Adds `slot` so many times, or takes it away.
    pub(super) fn add(&mut self, slot: &Self, times: i64) {
        for (name, &parts) in &slot.0 {
            let sum = i128::from(self.parts(name)) + i128::from(parts) * i128::from(times);
            match sum.clamp(0, u64::MAX.into()) as u64 {
                0 => self.0.remove(name),
                sum => self.0.insert(name.clone(), sum),
            };
        }
    }
}

impl FromStr for Resources {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::new(Scanner::list("resources", text, |scanner| {
            let name = scanner.key("a resource name")?;
            scanner.expect("=")?;
            Ok((name, scanner.word("a number", |word| word.parse().ok())?))
        })?)
    }
}

impl fmt::Display for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&joined(self.iter().map(|(name, amount)| format!("{name}={amount}"))))
    }
}
