//! Each bug that can be planted in the library has a test that plants it.

use std::collections::BTreeSet;

use syn::visit::{self, Visit};

use crate::{assert_none, files_under, read};

#[derive(Default)]
struct Bugs {
    declared: BTreeSet<String>,
    named_by_tests: BTreeSet<String>,
    is_in_test: bool,
}

impl Visit<'_> for Bugs {
    fn visit_item_enum(&mut self, item: &syn::ItemEnum) {
        if item.ident == "Bug" {
            self.declared.extend(item.variants.iter().map(|variant| variant.ident.to_string()));
        }
    }

    fn visit_item_fn(&mut self, item: &syn::ItemFn) {
        let outer = self.is_in_test;
        self.is_in_test |= item.attrs.iter().any(|attribute| attribute.path().is_ident("test"));
        visit::visit_item_fn(self, item);
        self.is_in_test = outer;
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let names: Vec<_> = path.segments.iter().map(|segment| segment.ident.to_string()).collect();
        if let [.., owner, variant] = &names[..]
            && owner == "Bug"
            && self.is_in_test
        {
            self.named_by_tests.insert(variant.clone());
        }
    }
}

fn never_planted(sources: impl Iterator<Item = String>) -> Vec<String> {
    let mut bugs = Bugs::default();
    for source in sources.filter(|source| source.contains("Bug")) {
        bugs.visit_file(&syn::parse_file(&source).unwrap());
    }
    assert!(!bugs.declared.is_empty(), "there is no `enum Bug`");
    bugs.declared.difference(&bugs.named_by_tests).map(|bug| format!("no test plants Bug::{bug}")).collect()
}

#[test]
fn every_bug_is_planted_by_a_test() {
    let sources = files_under("src").into_iter().filter(|path| path.extension() == Some("rs".as_ref()));
    assert_none(never_planted(sources.map(read)));
}

#[test]
fn a_bug_that_only_the_product_names_is_found() {
    let source =
        "enum Bug { A, B } fn product() { Bug::B.is_planted(); } #[test] fn test() { Bug::A.plant() }";
    assert_eq!(never_planted([source.to_owned()].into_iter()), ["no test plants Bug::B"]);
}
