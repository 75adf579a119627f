//! Settings from `TENSORWIRE_*` variables.

use std::env::{self, VarError};
use std::fmt::Display;
use std::ops::RangeInclusive;

use crate::error::{Result, error};

/// The value of `TENSORWIRE_<name>` without surrounding space. An empty one counts as unset.
pub(crate) fn text(name: &str) -> Result<Option<String>> {
    match env::var(format!("TENSORWIRE_{name}")) {
        Ok(value) => Ok(Some(value.trim().to_owned()).filter(|value| !value.is_empty())),
        Err(VarError::NotPresent) => Ok(None),
        Err(VarError::NotUnicode(_)) => Err(error!(InvalidArgument, "TENSORWIRE_{name} is not UTF-8")),
    }
}

/// The argument if there is one, else the variable.
pub(crate) fn text_unless(given: &Option<String>, name: &str) -> Result<Option<String>> {
    if given.is_some() { Ok(given.clone()) } else { text(name) }
}

pub(crate) fn parsed<T, E: Display>(
    name: &str,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Result<Option<T>> {
    let parse = |value: String| {
        parse(&value).map_err(|cause| error!(InvalidArgument, "TENSORWIRE_{name} is {value:?}: {cause}"))
    };
    text(name)?.map(parse).transpose()
}

pub(crate) fn number(name: &str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
    parsed(name, |value| {
        let number = value.parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| format!("expected a whole number from {} to {}", range.start(), range.end()))
    })
}
