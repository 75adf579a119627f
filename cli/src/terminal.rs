//! Everything printed: results on stdout, remarks and progress on stderr.
//!
//! Keys and file names come from other processes, so control characters never reach a terminal.

use std::{
    fmt::Display,
    io::{self, BufWriter, Write},
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::failure::{Failure, Result};

/// Prints lines on stdout. A reader that has gone away, such as `head`, is no failure.
pub fn print(lines: impl IntoIterator<Item = impl Display>) -> Result<()> {
    let mut stdout = BufWriter::new(io::stdout().lock());
    let written = lines.into_iter().try_for_each(|line| writeln!(stdout, "{line}"));
    match written.and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Failure::io("write to stdout", error)),
        _ => Ok(()),
    }
}

pub fn print_json(value: &serde_json::Value) -> Result<()> {
    // JSON escapes only the ASCII controls by itself. The others can occur only inside strings.
    let mut text = String::new();
    for c in value.to_string().chars() {
        if steers_terminals(c) {
            text.push_str(&format!("\\u{:04x}", u32::from(c)));
        } else {
            text.push(c);
        }
    }
    print([text])
}

/// Prints left-aligned columns, with every cell escaped.
pub fn print_table<const N: usize>(
    titles: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Result<()> {
    /// One very long cell overflows instead of widening every row.
    const WIDTH_MAX: usize = 80;
    let rows = [titles.map(String::from)].into_iter().chain(rows);
    let rows: Vec<_> = rows.map(|row| row.map(|cell| escape(&cell))).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        let widths = rows.iter().map(|row| row[column].chars().count());
        widths.filter(|&width| width <= WIDTH_MAX).max().unwrap_or(0)
    });
    print(rows.iter().map(|row| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned()
    }))
}

/// Prints "`label`: `message`" on stderr.
pub fn remark(label: &str, message: impl Display) {
    // With stderr closed there is nowhere left to report to.
    let _ = writeln!(io::stderr(), "{label}: {}", escape(&message.to_string()));
}

/// A bar on stderr that is drawn only on a terminal, and erased when dropped.
pub fn progress(len_bytes: u64) -> ProgressBar {
    let template = "{wide_bar} {bytes} of {total_bytes}, {decimal_bytes_per_sec}, {eta} left";
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    ProgressBar::new(len_bytes).with_style(style).with_finish(ProgressFinish::AndClear)
}

pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if steers_terminals(c) {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    escaped
}

/// Control characters, and the marks that reorder or break a line.
fn steers_terminals(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}
