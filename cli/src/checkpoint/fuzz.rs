//! Seeded fuzzing of what a checkpoint's files and keys say. It takes the variables of `make fuzz`.

use std::time::{Duration, Instant};

use super::header;
use super::manifest::{Body, Manifest, ManifestFile, Mark, is_contained};

const JSON: &str = r#"{"__metadata__":{"format":"pt"},"a":{"dtype":"F32","shape":[2,3],"data_offsets":[0,24]},
"b":{"dtype":"F4","shape":[2,2],"data_offsets":[24,26]},"c":{"dtype":"BF16","shape":[0,7],"data_offsets":[26,26]}}"#;
const WORDS: &[&str] = &[
    "0",
    "1",
    "3",
    ",1",
    "-",
    "[]",
    "null",
    "\"",
    "a",
    "../",
    "4294967296",
    "2305843009213693952",
    "18446744073709551615",
];

fn damage(rng: &mut fastrand::Rng, sound: &[u8]) -> Vec<u8> {
    let mut bytes = sound.to_vec();
    for _ in 0..rng.usize(1..4) {
        // Numbers are where a header can be well-formed and wrong.
        let from = rng.usize(..=bytes.len());
        let digit = bytes[from..].iter().position(u8::is_ascii_digit).filter(|_| rng.bool());
        let at = from + digit.unwrap_or(0);
        let patch = if rng.u8(..4) == 0 { vec![rng.u8(..)] } else { WORDS[rng.usize(..WORDS.len())].into() };
        bytes.splice(at..bytes.len().min(at + rng.usize(..2)), patch);
    }
    bytes
}

fn check(rng: &mut fastrand::Rng) {
    let json = damage(rng, JSON.as_bytes());
    if let Ok(parsed) = header::parse(&[&(json.len() as u64).to_le_bytes()[..], &json].concat()) {
        for tensor in &parsed.tensors {
            let elements = tensor.shape.iter().fold(1u64, |product, &len| product.saturating_mul(len));
            assert_eq!(elements * tensor.dtype.size_bytes(), tensor.len_bytes, "{tensor:?}");
        }
        let again = header::parse(&header::write(&parsed.metadata, &parsed.tensors).unwrap()).unwrap();
        assert_eq!((again.data_bytes, again.tensors.len()), (parsed.data_bytes, parsed.tensors.len()));
    }

    let mark = Mark { publisher: 0x10, prefix_bytes: 2, is_lasting: true };
    if let Some(read) = Mark::from_meta(&damage(rng, &mark.to_meta())) {
        assert_eq!(Mark::from_meta(&read.to_meta()), Some(read));
    }
    let files = vec![ManifestFile { path: "0/1/2.json".into(), head: b"{}".into(), body: Body::parts(9) }];
    let sound = Manifest { mark, is_folder: true, files }.encode().unwrap();
    if let Ok(manifest) = Manifest::decode(&damage(rng, &sound)) {
        assert!(manifest.files.iter().all(|file| is_contained(&file.path)));
    }
}

#[test]
fn a_damaged_header_mark_or_manifest_is_refused_or_consistent() {
    let setting = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let (first, time) = (setting("FUZZ_SEED").unwrap_or(0), setting("FUZZ_SECONDS").map(Duration::from_secs));
    let (start, mut count) = (Instant::now(), 0);
    while time.map_or(count < 5000, |time| count == 0 || start.elapsed() < time) {
        let seed = first.wrapping_add(count);
        let passed = std::panic::catch_unwind(|| check(&mut fastrand::Rng::with_seed(seed))).is_ok();
        assert!(passed, "repeat it with FUZZ_SEED={seed} FUZZ_SECONDS=0");
        count += 1;
    }
    println!("{count} cases from seed {first}");
}
