//! Has the C compiler hold the declarations against the installed header.

use std::any::{type_name, type_name_of_val};
use std::io::Write;
use std::process::{Command, Stdio};

use ibverbs_sys::*;

/// The C spelling of a type in a signature, from Rust's name for it.
fn c_type(rust: &str) -> String {
    if let Some(pointee) = rust.strip_prefix("*mut ") {
        return format!("{} *", c_type(pointee));
    }
    match rust.rsplit("::").next().unwrap() {
        "()" | "c_void" => "void".into(),
        "*const i8" | "*const u8" => "const char *".into(),
        "usize" => "size_t".into(),
        "isize" => "ssize_t".into(),
        name if name.starts_with("ibv_") => format!("struct {name}"),
        name if name.starts_with('u') => format!("uint{}_t", &name[1..]),
        name => format!("int{}_t", &name[1..]),
    }
}

fn has_signature(expression: &str, rust: &str) -> String {
    let (arguments, result) = rust.split_once("fn(").unwrap().1.split_once(')').unwrap();
    let result = c_type(result.strip_prefix(" -> ").unwrap_or("()"));
    let arguments = if arguments.is_empty() { "()" } else { arguments };
    let arguments = arguments.split(", ").map(c_type).collect::<Vec<_>>().join(", ");
    format!("__builtin_types_compatible_p(__typeof__({expression}), {result} (*)({arguments}))")
}

/// The compiler's complaints.
fn compile(claims: &[String]) -> String {
    // The exported `ibv_query_port` takes a prefix of `ibv_port_attr` under another name.
    let mut source =
        "#define _compat_ibv_port_attr ibv_port_attr\n#include <infiniband/verbs.h>\n".to_owned();
    source.extend(claims.iter().map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n")));
    let mut command = Command::new("cc");
    command.args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped());
    let mut compiler = command.spawn().unwrap();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    let output = compiler.wait_with_output().unwrap();
    assert_eq!(output.status.success(), output.stderr.is_empty());
    String::from_utf8(output.stderr).unwrap()
}

#[test]
#[ignore = "needs libibverbs-dev; `make test-rdma` runs it"]
fn every_declaration_agrees_with_the_header() {
    let mut claims: Vec<_> = CONSTANTS.iter().map(|(name, value)| format!("{name} == {value}")).collect();
    for Layout { name, size, members } in LAYOUTS {
        claims.extend(size.map(|size| format!("sizeof(struct {name}) == {size}")));
        for (path, offset, size) in members.iter().filter(|member| !member.0.starts_with('_')) {
            claims.push(format!("offsetof(struct {name}, {path}) == {offset}"));
            claims.push(format!("sizeof(((struct {name} *)0)->{path}) == {size}"));
        }
    }
    for (member, rust) in [
        ("poll_cq", type_name::<PollCq>()),
        ("req_notify_cq", type_name::<ReqNotifyCq>()),
        ("post_send", type_name::<PostSend>()),
    ] {
        claims.push(has_signature(&format!("((struct ibv_context_ops *)0)->{member}"), rust));
    }
    macro_rules! functions {
        ($($required:ident)*; $($optional:ident)*) => {
            // Without `..`, a function that is missing here does not compile.
            let Verbs { $($required,)* $($optional,)* } = load(None).unwrap();
            $(claims.push(has_signature(concat!("&", stringify!($required)), type_name_of_val($required)));)*
            $(claims.push(has_signature(concat!("&", stringify!($optional)), type_name_of_val(&$optional.unwrap())));)*
        };
    }
    functions!(
        ibv_fork_init ibv_get_device_list ibv_free_device_list ibv_open_device ibv_close_device ibv_query_device
        ibv_query_port _ibv_query_gid_table ibv_alloc_pd ibv_dealloc_pd ibv_reg_mr_iova2 ibv_dereg_mr
        ibv_create_comp_channel ibv_destroy_comp_channel ibv_create_cq ibv_destroy_cq ibv_get_cq_event
        ibv_ack_cq_events ibv_create_qp ibv_modify_qp ibv_destroy_qp ibv_wc_status_str;
        ibv_reg_dmabuf_mr ibv_is_fork_initialized
    );
    let complaints = compile(&claims);
    assert!(complaints.is_empty(), "{complaints}");

    let wrong = has_signature("&ibv_dereg_mr", type_name::<PollCq>());
    assert!(compile(&[wrong]).contains("ibv_dereg_mr"), "a wrong declaration must be noticed");
}
