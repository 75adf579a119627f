//! Writes `include/tensorwire.h` from `src/ffi`, and tests that the committed copy is current.
#![forbid(unsafe_code)]

use std::{error::Error, fs, path::PathBuf};

const HEADER: &str = "include/tensorwire.h";

fn in_repository(path: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "../..", path].iter().collect()
}

fn generate() -> Result<Vec<u8>, Box<dyn Error>> {
    let mut header = Vec::new();
    cbindgen::Builder::new()
        .with_config(cbindgen::Config::from_file(in_repository("cbindgen.toml"))?)
        .with_src(in_repository("src/ffi/mod.rs"))
        .generate()?
        .write(&mut header);
    Ok(header)
}

fn main() -> Result<(), Box<dyn Error>> {
    Ok(fs::write(in_repository(HEADER), generate()?)?)
}

#[test]
fn the_committed_header_is_current() {
    let committed = fs::read(in_repository(HEADER)).unwrap();
    assert!(
        committed == generate().unwrap(),
        "{HEADER} differs from what src/ffi declares; run `make header`"
    );
}
