//! The rules for imports and `impl` blocks that docs/architecture.md states.

use std::collections::{BTreeMap, BTreeSet};

use crate::sources::{Crate, Path};
use crate::{assert_none, read, repository};

const IMPL_FILES_MAX: usize = 5;

fn parse(folder: &str, root_file: &str) -> Crate {
    Crate::parse(root_file, &|file| std::fs::read_to_string(repository().join(folder).join(file)).ok())
}

/// The backquoted names in the first column of the first table under "## Modules".
fn documented_order(page: &str) -> Vec<&str> {
    let section = page.lines().skip_while(|line| *line != "## Modules");
    let rows = section.skip_while(|line| !line.starts_with('|')).take_while(|line| line.starts_with('|'));
    let names = rows.flat_map(|row| row.split('|').nth(1).unwrap().split('`').skip(1).step_by(2));
    names.map(|name| name.trim_end_matches('/')).collect()
}

fn breaches_of_order(sources: &Crate, order: &[&str]) -> Vec<String> {
    let position = |name: &String| order.iter().position(|listed| listed == name);
    let mut problems = BTreeSet::new();
    for name in order.iter().map(|name| name.to_string()) {
        let is_for_tests = sources.modules[&Path::new()].test_modules.contains(&name);
        if !is_for_tests && !sources.modules.contains_key(&vec![name.clone()]) {
            problems.insert(format!("`{name}` is listed, and is no module"));
        }
    }
    for (location, module) in &sources.modules {
        let Some(top) = location.first() else { continue };
        let Some(own_position) = position(top) else {
            problems.insert(format!("`{top}` is not listed"));
            continue;
        };
        for path in module.paths.iter().filter_map(|path| sources.absolute(location, path)) {
            let Some(name) = path.first().filter(|name| *name != "*") else {
                problems.insert(format!("{} imports the whole crate", module.file));
                continue;
            };
            let used = sources.reexport(name).map_or(name.clone(), |path| path[0].clone());
            if position(&used) > Some(own_position) {
                problems.insert(format!("{} imports `{used}`, which comes after `{top}`", module.file));
            }
        }
    }
    problems.into_iter().collect()
}

fn scattered_types(sources: &Crate) -> Vec<String> {
    let mut files = BTreeMap::<Path, BTreeSet<&str>>::new();
    for (location, module) in &sources.modules {
        for definition in module.impls.iter().filter_map(|path| sources.definition(location, path)) {
            files.entry(definition).or_default().insert(&module.file);
        }
    }
    files.retain(|definition, files| definition[0] != "directory" && files.len() > IMPL_FILES_MAX);
    files
        .iter()
        .map(|(definition, files)| format!("{} has impls in {files:?}", definition.join("::")))
        .collect()
}

/// Cycles between files, a module and its child included, and between folders taken as wholes.
fn cycles(sources: &Crate) -> Vec<String> {
    let mut problems = BTreeSet::new();
    for depth in 1..=sources.modules.keys().map(Vec::len).max().unwrap() {
        let name = |path: &[String]| [&["crate".into()], &path[..depth.min(path.len())]].concat().join("::");
        let mut edges = BTreeSet::new();
        for (location, module) in &sources.modules {
            let paths = module.paths.iter().filter_map(|path| sources.absolute(location, path));
            edges.extend(paths.map(|path| (name(location), name(sources.module_on(&path)))));
        }
        edges.retain(|(from, to)| from != to);
        // An edge of a cycle has one that leads to it and one that goes on from it.
        while let Some(loose) = edges.iter().find(|(from, to)| {
            !edges.iter().any(|edge| edge.1 == *from) || !edges.iter().any(|edge| edge.0 == *to)
        }) {
            edges.remove(&loose.clone());
        }
        problems.extend(edges.iter().map(|(from, to)| format!("{from} -> {to}")));
    }
    problems.into_iter().collect()
}

#[test]
fn a_module_of_the_library_imports_only_those_before_it() {
    let page = read("docs/architecture.md");
    assert_none(breaches_of_order(&parse("src", "lib.rs"), &documented_order(&page)));
}

#[test]
fn no_type_outside_the_directory_has_impls_in_more_than_five_files() {
    assert_none(scattered_types(&parse("src", "lib.rs")));
}

#[test]
fn the_modules_of_the_command_have_no_cycle() {
    assert_none(cycles(&parse("cli/src", "main.rs")));
}

/// The checks themselves, on small crates.
mod samples {
    use super::*;

    fn sample(files: &[(&str, &str)]) -> Crate {
        Crate::parse("lib.rs", &|name| files.iter().find(|file| file.0 == name).map(|file| file.1.into()))
    }

    fn breaches_in_low(source: &str) -> Vec<String> {
        let root = "mod low; mod high {} #[cfg(test)] mod testing; pub use high::{Peer, Old as New};";
        let files = [("lib.rs", root), ("low/mod.rs", "mod inner;"), ("low/inner.rs", source)];
        breaches_of_order(&sample(&files), &["low", "high", "testing"])
    }

    #[test]
    fn an_import_from_later_in_the_order_is_found_in_every_form() {
        for source in [
            "use crate::high::Peer;",
            "use crate::{low, high::{self as other}};",
            "use super::super::high::*;",
            "use crate::Peer;",
            "use crate::{New};",
            "fn f(_: Vec<crate::Peer>) {}",
            "fn f() { crate::high::g() }",
            "fn f() { assert!(1 == (crate::high::g())); }",
            "macro_rules! m { () => { $crate::high::g() } }",
            "mod nested { use super::super::super::Peer; }",
            "#[cfg(any(test, debug_assertions))] use crate::high;",
        ] {
            assert_eq!(
                breaches_in_low(source),
                ["low/inner.rs imports `high`, which comes after `low`"],
                "{source}"
            );
        }
        assert_eq!(breaches_in_low("use crate::*;"), ["low/inner.rs imports the whole crate"]);
    }

    #[test]
    fn tests_comments_strings_and_other_crates_do_not_count() {
        for source in [
            "#[cfg(test)] mod tests { use crate::high; }",
            "#[cfg(test)] use crate::high;",
            "fn f() { #[cfg(test)] if crate::testing::g() {} #[cfg(test)] let _ = crate::Peer; }",
            "/// [`crate::Peer`]\nfn f() { /* crate::high */ g(\"crate::high\") }",
            "use other::high; use super::high as sibling; use crate::FOREVER;",
        ] {
            assert_none(breaches_in_low(source));
        }
    }

    #[test]
    fn the_table_has_every_module_and_no_other() {
        let page = "## Modules\n\nA `word`.\n\n| Module | Job |\n| --- | --- |\n| `a`, `gone/` | Not `b`. |\n\n| `b` |";
        let problems =
            breaches_of_order(&sample(&[("lib.rs", "mod a {} mod b {}")]), &documented_order(page));
        assert_eq!(problems, ["`b` is not listed", "`gone` is listed, and is no module"]);
    }

    #[test]
    fn impls_count_for_their_type_under_any_name_and_not_for_a_namesake() {
        let scattered = |top: &str, last: &str| {
            let root = format!("mod {top}; pub use {top}::T;");
            let top = ["mod", "a", "b", "c", "d", "e"].map(|file| format!("{top}/{file}.rs"));
            scattered_types(&sample(&[
                ("lib.rs", &root),
                (&top[0], "mod a; mod b; mod c; mod d; mod e; pub use a::T; impl T {}"),
                (&top[1], "pub struct T; impl T {} impl T {}"),
                (&top[2], "use super::*; impl Drop for T {}"),
                (&top[3], "use crate::T as U; impl U {}"),
                (&top[4], "use super::a; impl<X> a::T<X> {}"),
                (&top[5], last),
            ]))
        };
        assert!(scattered("peer", "impl super::T {}")[0].starts_with("peer::a::T has impls in"));
        assert_none(scattered("peer", "use super::*; struct T; impl T {}"));
        assert_none(scattered("peer", "#[cfg(test)] impl super::T {}"));
        assert_none(scattered("directory", "impl super::T {}"));
    }

    #[test]
    fn cycles_are_found_between_siblings_parents_and_folders() {
        let cycles = |source| cycles(&sample(&[("lib.rs", source)]));
        assert_none(cycles("use a::X; mod a { use crate::b; mod c { use crate::b::Y; } } mod b {}"));
        assert_eq!(
            cycles("use a::X; mod a { use crate::b; } mod b { use crate::c; } mod c { use crate::a::X; }"),
            ["crate::a -> crate::b", "crate::b -> crate::c", "crate::c -> crate::a"]
        );
        assert_eq!(
            cycles("mod a { fn f() { b::g() } mod b { use super::X; } }"),
            ["crate::a -> crate::a::b", "crate::a::b -> crate::a"]
        );
        assert_eq!(
            cycles("mod a { mod x { use crate::b; } mod y {} } mod b { use crate::a::y; }"),
            ["crate::a -> crate::b", "crate::b -> crate::a"]
        );
    }
}
