//! Why a command failed, as a message and an exit code.

use std::{fmt, io, path::Path};

use tensorwire::ErrorKind;

pub const EXIT_CODES: &str = "\
Exit codes:
  0  success
  1  any other failure, such as a full disk
  2  wrong arguments
  3  no node answers
  4  wrong token
  5  keys not found
  6  an input file is missing or malformed
  7  the source was lost or changed";

/// Scripts rely on these numbers: append only.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    Other = 1,
    Usage = 2,
    NoNode = 3,
    WrongToken = 4,
    NotFound = 5,
    BadInput = 6,
    SourceLost = 7,
}

impl Exit {
    pub fn because(self, message: impl Into<String>) -> Failure {
        Failure { exit: self, message: message.into() }
    }
}

#[derive(Debug)]
pub struct Failure {
    pub exit: Exit,
    message: String,
}

pub type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    /// Reads "cannot `action`: `cause`".
    pub fn io(action: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        Exit::Other.because(format!("cannot {action}: {}", cause.into()))
    }

    pub fn bad_input(path: &Path, reason: impl fmt::Display) -> Self {
        Exit::BadInput.because(format!("{}: {reason}", path.display()))
    }
}

impl From<tensorwire::Error> for Failure {
    fn from(error: tensorwire::Error) -> Self {
        let exit = match error.kind() {
            ErrorKind::InvalidArgument => Exit::Usage,
            ErrorKind::Unavailable => Exit::NoNode,
            ErrorKind::Unauthorized => Exit::WrongToken,
            ErrorKind::NotFound => Exit::NotFound,
            ErrorKind::PeerLost | ErrorKind::Withdrawn => Exit::SourceLost,
            _ => Exit::Other,
        };
        exit.because(error.message())
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}
