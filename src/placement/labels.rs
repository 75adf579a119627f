//! What a node says of itself, for selectors to match.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::syntax::{Scanner, check_key, joined, spelled};
use crate::error::{Error, Result, ensure};
use crate::limits::{LABELS_BYTES_MAX, LABELS_MAX};

/// Only a node itself sets labels that start with this.
pub(crate) const BUILT_IN_PREFIX: &str = "tensorwire/";
pub(crate) const NODE_ID_LABEL: &str = "tensorwire/node-id";
pub(crate) const HOST_LABEL: &str = "tensorwire/host";

/// A node's labels, parsed from text such as `gpu=A100,rack="row 3"`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Labels(BTreeMap<String, String>);

impl Labels {
    /// Keys consist of ASCII letters, digits and `-_./`, and do not repeat. Values have no control characters.
    pub fn new<K: Into<String>, V: Into<String>>(pairs: impl IntoIterator<Item = (K, V)>) -> Result<Self> {
        let mut labels = BTreeMap::new();
        for (key, value) in pairs {
            let (key, value): (String, String) = (key.into(), value.into());
            check_key("the label key", &key)?;
            let has_control = value.contains(char::is_control);
            ensure!(!has_control, InvalidArgument, "label {key:?} has a control character");
            ensure!(!labels.contains_key(&key), InvalidArgument, "label {key:?} is given twice");
            labels.insert(key, value);
        }
        let count = labels.len();
        let len_bytes: usize = labels.iter().map(|(key, value)| key.len() + value.len()).sum();
        ensure!(
            count <= LABELS_MAX && len_bytes <= LABELS_BYTES_MAX,
            LimitExceeded,
            "{count} labels of {len_bytes} bytes are over the limit of {LABELS_MAX} labels or {LABELS_BYTES_MAX} bytes"
        );
        Ok(Self(labels))
    }

    /// The value of one label.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    /// Keys and values, sorted by key.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }
}

impl FromStr for Labels {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::new(Scanner::list("labels", text, |scanner| {
            let key = scanner.key("a label key")?;
            scanner.expect("=")?;
            Ok((key, scanner.value()?))
        })?)
    }
}

impl fmt::Display for Labels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&joined(self.iter().map(|(key, value)| format!("{key}={}", spelled(value)))))
    }
}
