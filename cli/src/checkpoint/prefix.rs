//! Which keys a prefix names. `m1` names `m1/w`, and not `m10/w`, which only begins with it.

use tensorwire::Stat;

use super::manifest::{self, Mark};
use crate::units;

/// How a key that begins with a prefix goes on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fit {
    /// The prefix ends where a name does.
    Whole,
    /// It ends inside the last name of a program's key, as `block` does in `block7`.
    Partial,
    /// The key belongs to another checkpoint, folder, tensor or number.
    Other,
}

/// Judges keys that begin with the prefix, and the manifests and parts of checkpoints that do.
pub fn judge(prefix: &str, listing: Vec<Stat>) -> Vec<(Fit, Stat)> {
    let is_checkpoint = listing.iter().any(|stat| subject(prefix, stat).1 == Some(prefix));
    let judged = listing.into_iter().map(|stat| {
        let (key, checkpoint) = subject(prefix, &stat);
        (fit(prefix, is_checkpoint, key, checkpoint), stat)
    });
    judged.collect()
}

/// The key by which to judge, and the prefix of the checkpoint that it belongs to.
fn subject<'a>(prefix: &str, stat: &'a Stat) -> (&'a str, Option<&'a str>) {
    let key = match manifest::strip_reserved(&stat.key) {
        Some(key) if key.starts_with(prefix) && !manifest::is_reserved(prefix) => key,
        _ if manifest::is_reserved(&stat.key) => return (&stat.key, None),
        _ => &stat.key,
    };
    (key, Mark::from_meta(&stat.meta).and_then(|mark| key.get(..mark.prefix_bytes)))
}

fn fit(prefix: &str, is_checkpoint: bool, key: &str, checkpoint: Option<&str>) -> Fit {
    let whole_if = |is_whole| if is_whole { Fit::Whole } else { Fit::Other };
    let rest = key.strip_prefix(prefix).unwrap_or(key);
    if prefix.is_empty() || prefix.ends_with('/') {
        Fit::Whole
    } else if is_checkpoint {
        whole_if(checkpoint == Some(prefix))
    } else if !ends_in_word(prefix) || rest.starts_with('/') {
        Fit::Whole
    } else if let Some(checkpoint) = checkpoint.filter(|checkpoint| checkpoint.len() > prefix.len()) {
        whole_if(stands_for(prefix, checkpoint))
    } else if rest.contains('/') {
        Fit::Other
    } else if rest.is_empty() || rest.starts_with(['.', ':']) {
        Fit::Whole
    } else if checkpoint.is_some()
        || (prefix.ends_with(char::is_numeric) && rest.starts_with(char::is_numeric))
    {
        Fit::Other
    } else {
        Fit::Partial
    }
}

pub fn ends_in_word(prefix: &str) -> bool {
    prefix.ends_with(char::is_alphanumeric)
}

/// Whether `prefix` is that of the checkpoint, or lacks only its closing punctuation.
pub fn stands_for(prefix: &str, checkpoint: &str) -> bool {
    checkpoint.strip_prefix(prefix).is_some_and(|rest| {
        rest.is_empty()
            || (!prefix.is_empty() && !prefix.ends_with('/') && !rest.contains(char::is_alphanumeric))
    })
}

/// What to tell the user of the keys that were left alone, if there are any.
pub fn passed_over(prefix: &str, others: &[(Fit, Stat)]) -> Option<String> {
    let mut keys = others.iter().map(|(_, stat)| &stat.key).filter(|key| key.starts_with(prefix));
    let first = keys.next()?;
    let count = units::count(1 + keys.count(), "key");
    Some(format!("passing over {count} in which {prefix:?} is only part of a name, such as {first:?}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_names_only_the_keys_in_which_it_ends_a_name() {
        for (prefix, key, checkpoint, expected) in [
            ("m1", "m1/w", Some("m1/"), Fit::Whole),
            ("m1", "m1.w", Some("m1."), Fit::Whole),
            ("m1", "m1/step2/w", Some("m1/step2/"), Fit::Whole),
            ("m1", "m10/w", Some("m10/"), Fit::Other),
            ("m1", "m10w", Some("m10"), Fit::Other),
            ("m1", "m1.5/w", Some("m1.5/"), Fit::Other),
            ("m1", "m1-old.w", Some("m1-old."), Fit::Other),
            ("step-", "step-10/w", Some("step-10/"), Fit::Whole),
            ("m/h.1", "m/h.1.w", Some("m/"), Fit::Whole),
            ("m/h.1", "m/h.10.w", Some("m/"), Fit::Other),
            ("m/h", "m/head", Some("m/"), Fit::Other),
            ("m1", "m1", None, Fit::Whole),
            ("m1", "m1/w", None, Fit::Whole),
            ("m1", "m10/w", None, Fit::Other),
            ("m1", "m1.5/w", None, Fit::Other),
            ("block1", "block10", None, Fit::Other),
            ("block", "block10", None, Fit::Partial),
        ] {
            assert_eq!(fit(prefix, false, key, checkpoint), expected, "{prefix} in {key}");
        }
        assert_eq!(fit("m1", true, "m10.w", Some("m1")), Fit::Whole);
        assert_eq!(fit("m1.", true, "m1.5/w", Some("m1.5/")), Fit::Other);
    }
}
