//! `header-check HEADERS ROOT`: compares every vendor declaration in the repository at ROOT with
//! what bindgen makes of the headers that `fetch.py` unpacked into HEADERS.

mod declarations;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use declarations::{Declarations, Shape};

const SOURCES: [&str; 4] =
    ["sys/nccl-sys/src", "sys/hccl-sys/src", "doubles/simulator/src/api", "doubles/harness/src"];
/// Whatever we declare under such a name must be in a header.
const PREFIXES: [&str; 9] = ["cu", "CU", "nccl", "NCCL", "acl", "ACL", "Hccl", "HCCL", "doubles_"];
/// The check must refuse each of these.
const CONTROLS: [&str; 7] = [
    "const HCCL_DATA_TYPE_UINT8: c_int = 1;",
    "const ncclNoSuchConstant: c_int = 1;",
    "#[repr(C)] struct ncclUniqueId { internal: [u8; 127] }",
    "#[repr(C)] struct CUmemLocation { id: c_int, r#type: c_int }",
    r#"extern "C" fn cuMemAlloc_v2(pointer: *mut u64, len_bytes: u32) -> c_int {}"#,
    r#"extern "C" fn aclrtGetDeviceCount(count: *mut i32) -> c_int {}"#,
    r#"extern "C" fn ncclGetUniqueId(id: *mut c_void) -> c_int {}"#,
];

const NCCL: &str = "#include <nccl.h>
    static const unsigned NCCL_CONFIG_MAGIC = ((ncclConfig_t)NCCL_CONFIG_INITIALIZER).magic;";

fn generate(source: &str, language: &str, includes: &[PathBuf]) -> Declarations {
    let bindings = bindgen::builder()
        .header_contents("wrapper.h", source)
        .clang_args(["-x", language])
        .clang_args(includes.iter().map(|folder| format!("-I{}", folder.display())))
        .allowlist_item(format!("({}).*", PREFIXES.join("|")))
        .default_enum_style(bindgen::EnumVariation::NewType { is_bitfield: false, is_global: true })
        .prepend_enum_name(false)
        .layout_tests(false)
        .generate_comments(false)
        .formatter(bindgen::Formatter::None)
        .generate();
    let mut declarations = Declarations::default();
    declarations.read(&bindings.unwrap_or_else(|error| panic!("{source}: {error}")).to_string());
    declarations
}

fn cann(folder: PathBuf) -> Declarations {
    let include = folder.join("torch_npu/include");
    let includes = [include.join("third_party/acl/inc"), include];
    generate("#include <third_party/hccl/inc/hccl/hccl.h>", "c++", &includes)
}

/// The newer CANN, with the older one's `HcclCommConfig`, which must be a prefix of its own.
fn with_old_config(mut new: Declarations, old: &Declarations) -> Declarations {
    let (Some(Shape::Struct(short)), Some(Shape::Struct(long))) =
        (old.shape("HcclCommConfig"), new.shape("HcclCommConfig"))
    else {
        panic!("HcclCommConfig is no struct");
    };
    assert!(long.starts_with(&short), "version 6 of HcclCommConfig is no prefix of the newer one");
    for name in ["HcclCommConfigDef", "HCCL_COMM_CONFIG_VERSION"] {
        new.items.insert(name.to_owned(), old.items[name].clone());
    }
    new
}

fn read_folder(folder: &Path) -> Declarations {
    let mut declarations = Declarations::default();
    for entry in std::fs::read_dir(folder).unwrap() {
        declarations.read(&std::fs::read_to_string(entry.unwrap().path()).unwrap());
    }
    declarations
}

fn vendor_names(ours: &Declarations) -> impl Iterator<Item = &String> {
    ours.items.keys().filter(|name| PREFIXES.iter().any(|prefix| name.starts_with(prefix)))
}

/// A name is looked up in the first set of headers that has it.
fn differences(ours: &Declarations, headers: &[Declarations]) -> Vec<String> {
    let compare = |name: &String| match (ours.shape(name), headers.iter().find_map(|set| set.shape(name))) {
        (_, None) => Some(format!("{name} is in no header")),
        (ours, theirs) => {
            (ours != theirs).then(|| format!("{name} is\n  {ours:?}\nbut the header has\n  {theirs:?}"))
        }
    };
    vendor_names(ours).filter_map(compare).collect()
}

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    let [folder, root] = &arguments[..] else { panic!("usage: header-check HEADERS ROOT") };
    let old_cann = cann(folder.join("cann-8.3"));
    let headers = [
        generate("#include <cuda.h>", "c", &[folder.join("cuda-12/nvidia/cuda_runtime/include")]),
        generate("#include <cuda.h>", "c", &[folder.join("cuda-13/nvidia/cu13/include")]),
        generate(NCCL, "c", &[folder.join("nccl/nvidia/nccl/include"), folder.join("nccl")]),
        with_old_config(cann(folder.join("cann-8.5")), &old_cann),
        generate("#include <doubles.h>", "c", &[root.join("doubles")]),
    ];
    for control in CONTROLS {
        let mut wrong = Declarations::default();
        wrong.read(control);
        assert_eq!(differences(&wrong, &headers).len(), 1, "the check accepts `{control}`");
    }
    let mut status = ExitCode::SUCCESS;
    for source in SOURCES {
        let ours = read_folder(&root.join(source));
        let mut found = differences(&ours, &headers);
        if source.contains("hccl") {
            let too_new = ours.required.iter().filter(|name| !old_cann.items.contains_key(*name));
            found.extend(too_new.map(|name| format!("{name} is required, but CANN 8.3 lacks it")));
        }
        let count = vendor_names(&ours).count();
        println!("{source}: {count} declarations, {} differences", found.len());
        found.iter().for_each(|difference| println!("{difference}"));
        if count == 0 || !found.is_empty() {
            status = ExitCode::FAILURE;
        }
    }
    status
}
