//! Everything printed: results on stdout, remarks and progress on stderr.
//!
//! Keys and file names come from other processes, so control characters never reach a terminal.

use std::{
    fmt::Display,
    io::{self, BufWriter, Write},
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tensorwire::printable;
use tracing_subscriber::{
    field::MakeExt,
    fmt::{FormatFields, format::debug_fn},
};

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
        if matches!(printable(c.encode_utf8(&mut [0; 4])), std::borrow::Cow::Owned(_)) {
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
    print(table(titles, rows))
}

pub fn table<const N: usize>(titles: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Vec<String> {
    /// One very long cell overflows instead of widening every row.
    const WIDTH_MAX: usize = 80;
    let rows = [titles.map(String::from)].into_iter().chain(rows);
    let rows: Vec<_> = rows.map(|row| row.map(|cell| escape(&cell))).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        let widths = rows.iter().map(|row| row[column].chars().count());
        widths.filter(|&width| width <= WIDTH_MAX).max().unwrap_or(0)
    });
    Vec::from_iter(rows.iter().map(|row| {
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
    printable(text).into_owned()
}

/// Writes the fields of a log record as `name=value`, and keeps the record to one line.
pub fn log_fields() -> impl for<'writer> FormatFields<'writer> + Send + Sync {
    let write = debug_fn(|writer, field, value| match (field.name(), escape(&format!("{value:?}"))) {
        ("message", text) => write!(writer, "{text}"),
        (name, text) => write!(writer, "{name}={text}"),
    });
    write.delimited(" ")
}

/// The rows and columns of the terminal on stdout.
pub fn size() -> (usize, usize) {
    let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: this request writes one `winsize`, or nothing.
    unsafe { libc::ioctl(libc::STDOUT_FILENO, libc::TIOCGWINSZ, &mut size) };
    if size.ws_row == 0 || size.ws_col == 0 { (24, 80) } else { (size.ws_row.into(), size.ws_col.into()) }
}

/// Replaces what a terminal of this size shows, or without one, appends. False once nobody reads.
pub fn draw(lines: &[String], size: Option<(usize, usize)>) -> Result<bool> {
    const HOME: &str = "\x1b[H";
    const CLEAR_LINE: &str = "\x1b[2K";
    const CLEAR_BELOW: &str = "\x1b[J";
    let text = match size {
        Some((rows, columns)) => {
            let fit =
                |line: &String| format!("{CLEAR_LINE}{}\n", String::from_iter(line.chars().take(columns)));
            format!("{HOME}{}{CLEAR_BELOW}", String::from_iter(lines.iter().take(rows - 1).map(fit)))
        }
        None => lines.join("\n") + "\n\n",
    };
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Failure::io("write to stdout", error)),
        written => Ok(written.is_ok()),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    #[test]
    fn a_log_record_is_one_line_without_control_characters_whatever_its_fields_hold() {
        let (hostile, (mut reader, writer)) = ("a\u{1b}[2J\nforged\u{9b}\u{202e}é", std::io::pipe().unwrap());
        let log = tracing_subscriber::fmt()
            .fmt_fields(super::log_fields())
            .with_writer(std::sync::Arc::new(writer));
        tracing::subscriber::with_default(log.finish(), || tracing::warn!(cause = %hostile, "{hostile}"));
        let (mut line, escaped) = (String::new(), r"a\u{1b}[2J\nforged\u{9b}\u{202e}é");
        reader.read_to_string(&mut line).unwrap();
        assert!(line.ends_with(&format!(" {escaped} cause={escaped}\n")), "{line:?}");
    }
}
