//! Finds the token: the argument, the variables, or a file that is made on first use.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use super::env;
use crate::error::{Error, Result, ensure, error};
use crate::wire::handshake::Secret;

const FILE_BYTES_MAX: u64 = 4096;

pub(crate) fn secret(given: &Option<String>) -> Result<Secret> {
    let token = match (env::text_unless(given, "TOKEN")?, env::text("TOKEN_FILE")?) {
        (Some(token), _) => token,
        (None, Some(path)) => read(Path::new(&path))?,
        (None, None) => per_user()?,
    };
    ensure!(!token.trim().is_empty(), InvalidArgument, "the token is empty");
    Ok(Secret::new(token.trim()))
}

fn read(path: &Path) -> Result<String> {
    let shown = path.display();
    let mut token = String::new();
    fs::File::open(path)
        .and_then(|file| file.take(FILE_BYTES_MAX + 1).read_to_string(&mut token))
        .map_err(|cause| Error::os(format_args!("read the token from {shown}"), cause))?;
    let fits = token.len() as u64 <= FILE_BYTES_MAX;
    ensure!(fits, LimitExceeded, "the token file {shown} is over {FILE_BYTES_MAX} bytes");
    // Editors on Windows put a byte order mark first.
    let token = token.trim_start_matches('\u{feff}').trim();
    ensure!(!token.is_empty(), InvalidArgument, "the token file {shown} is empty");
    Ok(token.to_owned())
}

fn per_user() -> Result<String> {
    let home = std::env::home_dir()
        .ok_or_else(|| error!(Io, "there is no home folder for a token file; set TENSORWIRE_TOKEN"))?;
    let folder = home.join(".tensorwire");
    let path = folder.join("token");
    if !path.exists() {
        let token = blake3::Hash::from(super::random()?).to_hex();
        let temporary = folder.join(format!("token.{:x}", super::random_u64()?));
        let made = create(&folder, &temporary, &path, &token);
        let _ = fs::remove_file(temporary);
        made.map_err(|cause| {
            error!(Io, "cannot create {}: {cause}; set TENSORWIRE_TOKEN instead", path.display())
        })?;
    }
    read(&path)
}

/// A link appears whole and never replaces a file, so processes that start together agree.
fn create(folder: &Path, temporary: &Path, path: &Path, token: &str) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(temporary)?;
    writeln!(file, "{token}")?;
    file.sync_all()?;
    fs::hard_link(temporary, path)
        .or_else(|cause| if cause.kind() == io::ErrorKind::AlreadyExists { Ok(()) } else { Err(cause) })
}
