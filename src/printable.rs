//! Keeps text from other processes, such as keys and labels, from steering a terminal or forging a log line.

use std::borrow::Cow;

/// `text`, with control characters, and the marks that reorder or break a line, spelt as escapes.
///
/// ```
/// assert_eq!(tensorwire::printable("é\n\u{1b}[2J"), r"é\n\u{1b}[2J");
/// ```
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(steers) {
        return text.into();
    }
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if steers(c) { escaped.extend(c.escape_default()) } else { escaped.push(c) }
    }
    escaped.into()
}

fn steers(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}
