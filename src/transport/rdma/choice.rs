//! The entries of `nics=`: `NAME[:PORT][/gid=N][/mtu=N][/tclass=N][/sl=N][/pkey=N]`.

use std::str::FromStr;

use crate::error::{Error, Result, ensure, error};
use crate::os::env;

/// The name that stands for every device.
const ANY: &str = "*";

/// What the user has fixed for some ports.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct NicChoice {
    /// `None` for every device.
    pub device: Option<String>,
    pub port: Option<u8>,
    pub gid_index: Option<u8>,
    pub mtu_bytes: Option<u32>,
    pub traffic_class: u8,
    pub service_level: u8,
    pub partition_index: u8,
}

impl NicChoice {
    /// The argument if there is one, else `TENSORWIRE_NICS`.
    pub fn list(given: Option<&[String]>) -> Result<Option<Vec<Self>>> {
        let Some(given) = given else {
            return env::parsed("NICS", |list| list.split(',').map(str::parse).collect::<Result<_>>());
        };
        ensure!(!given.is_empty(), InvalidArgument, "the list of NICs is empty");
        given.iter().map(|entry| entry.parse()).collect::<Result<_>>().map(Some)
    }

    pub fn covers(&self, device: &str, port: u8) -> bool {
        self.device.as_ref().is_none_or(|name| name == device) && self.port.is_none_or(|own| own == port)
    }
}

impl FromStr for NicChoice {
    type Err = Error;

    fn from_str(entry: &str) -> Result<Self> {
        let wrong =
            |expected: &str| error!(InvalidArgument, "cannot read the NIC {entry:?}: expected {expected}");
        let number = |text: &str, name: &str, least: u8, most: u8| {
            let number = text.parse().ok().filter(|number| (least..=most).contains(number));
            number.ok_or_else(|| wrong(&format!("a {name} from {least} to {most}")))
        };
        let mut parts = entry.trim().split('/');
        let place = parts.next().unwrap_or_default();
        let (name, port) = place.split_once(':').map_or((place, None), |(name, port)| (name, Some(port)));
        let is_name = |letter: char| letter.is_ascii_alphanumeric() || "_-.".contains(letter);
        if name != ANY && (name.is_empty() || !name.chars().all(is_name)) {
            return Err(wrong("a device such as mlx5_0 or mlx5_0:1, or *"));
        }
        let mut choice = Self {
            device: (name != ANY).then(|| name.to_owned()),
            port: port.map(|port| number(port, "port", 1, 255)).transpose()?,
            ..Self::default()
        };
        for setting in parts {
            match setting.split_once('=') {
                Some(("gid", value)) => choice.gid_index = Some(number(value, "gid", 0, 255)?),
                Some(("tclass", value)) => choice.traffic_class = number(value, "tclass", 0, 255)?,
                Some(("sl", value)) => choice.service_level = number(value, "sl", 0, 15)?,
                Some(("pkey", value)) => choice.partition_index = number(value, "pkey index", 0, 255)?,
                Some(("mtu", value)) => {
                    let mtu = value.parse().ok().filter(|mtu| [256, 512, 1024, 2048, 4096].contains(mtu));
                    choice.mtu_bytes =
                        Some(mtu.ok_or_else(|| wrong("an mtu of 256, 512, 1024, 2048 or 4096"))?);
                }
                _ => return Err(wrong("/gid=N, /mtu=N, /tclass=N, /sl=N or /pkey=N after the name")),
            }
        }
        Ok(choice)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_names_ports_and_fixes_their_settings() {
        let choice: NicChoice = " mlx5_0:2/gid=3/mtu=1024/tclass=106/sl=5/pkey=4".parse().unwrap();
        assert!(choice.covers("mlx5_0", 2) && !choice.covers("mlx5_0", 1) && !choice.covers("mlx5_01", 2));
        assert_eq!((choice.gid_index, choice.mtu_bytes), (Some(3), Some(1024)));
        assert_eq!((choice.traffic_class, choice.service_level, choice.partition_index), (106, 5, 4));
        assert!("*/sl=1".parse::<NicChoice>().unwrap().covers("any", 7));
    }

    #[test]
    fn a_bad_entry_is_quoted_with_what_was_expected() {
        for (entry, expected) in [
            ("", "a device"),
            ("a,b", "a device"),
            ("a:0", "a port from 1"),
            ("a/gid=256", "a gid from 0 to 255"),
            ("a/sl=16", "a sl from 0 to 15"),
            ("a/pkey=0x8001", "a pkey index from 0"),
            ("a/mtu=1500", "an mtu of"),
            ("a/speed=1", "/gid=N"),
        ] {
            let error = entry.parse::<NicChoice>().unwrap_err().to_string();
            assert!(error.contains(&format!("{entry:?}")) && error.contains(expected), "{error}");
        }
        assert!(NicChoice::list(Some(&[])).is_err());
    }
}
