//! The options with which every client reaches its node.

use std::{fs, path::PathBuf, time::Duration};

use tensorwire::{Peer, PeerOptions, Transport};

use crate::{
    failure::{Failure, Result},
    units,
};

/// There is no option for the token itself, because `ps` would show it to every user.
#[derive(clap::Args)]
pub struct TokenFile {
    /// File holding the token [default: $TENSORWIRE_TOKEN, else $TENSORWIRE_TOKEN_FILE, else
    /// ~/.tensorwire/token]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
}

impl TokenFile {
    pub fn read(&self) -> Result<Option<String>> {
        let Some(path) = &self.token_file else {
            return Ok(None);
        };
        let text = fs::read_to_string(path)
            .map_err(|error| Failure::bad_input(path, format!("cannot read the token file: {error}")))?;
        match text.trim_start_matches('\u{feff}').trim() {
            "" => Err(Failure::bad_input(path, "the token file is empty")),
            token => Ok(Some(token.to_owned())),
        }
    }
}

#[derive(clap::Args)]
pub struct Nics {
    /// The RDMA ports to use, each NAME[:PORT][/gid=N][/mtu=N][/tclass=N][/sl=N][/pkey=N] [default:
    /// $TENSORWIRE_NICS, else all]
    #[arg(long = "nics", value_name = "NICS", value_delimiter = ',')]
    pub chosen: Option<Vec<String>>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The node, or a comma-separated list [default: $TENSORWIRE_ADDRESS, else 127.0.0.1:7470]
    #[arg(long, value_name = "HOST:PORT")]
    pub address: Option<String>,
    /// Use only these, such as shm,tcp [default: $TENSORWIRE_TRANSPORTS, else all usable ones]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    pub transports: Option<Vec<Transport>>,
    #[command(flatten)]
    pub nics: Nics,
    /// Give up on a silent peer after this long [default: $TENSORWIRE_STALL_TIMEOUT, else 10]
    #[arg(long, value_name = "SECONDS", value_parser = units::parse_seconds)]
    stall_timeout: Option<Duration>,
    #[command(flatten)]
    token: TokenFile,
}

impl Connection {
    pub fn options(&self) -> Result<PeerOptions> {
        let mut options = PeerOptions::default();
        options.address = self.address.clone();
        options.transports = self.transports.clone();
        options.nics = self.nics.chosen.clone();
        options.stall_timeout = self.stall_timeout;
        options.token = self.token.read()?;
        Ok(options)
    }

    pub fn connect(&self) -> Result<Peer> {
        Ok(Peer::connect(&self.options()?)?)
    }
}
