//! Times, sizes and counts as people type and read them.

use std::time::Duration;

pub fn parse_seconds(text: &str) -> Result<Duration, String> {
    if matches!(text, "forever" | "inf") {
        return Ok(tensorwire::FOREVER);
    }
    let seconds = text.strip_suffix('s').unwrap_or(text).parse().ok();
    seconds
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or_else(|| "expected seconds, such as 30 or 0.5, or `forever`".into())
}

pub fn size(len_bytes: u64) -> String {
    indicatif::BinaryBytes(len_bytes).to_string()
}

/// "1.50 MiB of 1.00 GiB", or "none" where there is no room at all.
pub fn usage(used_bytes: u64, len_bytes: u64) -> String {
    if len_bytes == 0 { "none".into() } else { format!("{} of {}", size(used_bytes), size(len_bytes)) }
}

pub fn rate(len_bytes: u64, elapsed: Duration) -> String {
    let per_second = len_bytes as f64 / elapsed.as_secs_f64();
    format!("{}/s", indicatif::DecimalBytes(per_second as u64))
}

/// "1 key", "2 keys".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_seconds_and_never_negative() {
        assert_eq!(parse_seconds("0.5"), Ok(Duration::from_millis(500)));
        assert_eq!(parse_seconds("30s"), Ok(Duration::from_secs(30)));
        assert_eq!(parse_seconds("forever"), Ok(Duration::MAX));
        for text in ["-1", "NaN", "", "5m", "1e400"] {
            assert!(parse_seconds(text).is_err(), "{text}");
        }
    }
}
