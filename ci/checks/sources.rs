//! Parses a crate into its modules, with the paths that each names. Code under `cfg(test)` is left out.

use std::collections::{BTreeMap, BTreeSet};

use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};

/// A path's segments. That of a module starts at the crate's root, whose own is empty.
pub type Path = Vec<String>;

/// How many `use` declarations a name is followed through. Globs can lead in a circle.
const IMPORTS_FOLLOWED_MAX: usize = 6;

#[derive(Default)]
pub struct Module {
    pub file: String,
    /// All as written: in `use`, in code and in macros.
    pub paths: BTreeSet<Path>,
    /// The type of each `impl` block, as written.
    pub impls: Vec<Path>,
    /// The modules that it declares for tests only.
    pub test_modules: Vec<String>,
    types: BTreeSet<String>,
    /// The name that each `use` brings in, or `*`, and the path of that item or of the glob's module.
    imports: Vec<(String, Path)>,
}

pub struct Crate {
    pub modules: BTreeMap<Path, Module>,
}

impl Crate {
    /// `read` gives the text of a file, by its path from the folder of `root_file`.
    pub fn parse(root_file: &str, read: &dyn Fn(&str) -> Option<String>) -> Self {
        let mut parser = Parser { read, modules: BTreeMap::new(), current: Path::new() };
        parser.visit_source(root_file, &read(root_file).expect(root_file));
        Self { modules: parser.modules }
    }

    /// The full form of a path that `module` names, if it leads from there to a module of this crate.
    pub fn absolute(&self, module: &[String], path: &[String]) -> Option<Path> {
        let (first, rest) = path.split_first()?;
        let start = match first.as_str() {
            "crate" => Path::new(),
            "self" => module.to_vec(),
            "super" => module.split_last()?.1.to_vec(),
            _ => Some([module, &path[..1]].concat()).filter(|child| self.modules.contains_key(child))?,
        };
        self.absolute(&start, rest).or_else(|| Some([&start, rest].concat()))
    }

    /// The innermost module on an absolute path.
    pub fn module_on<'a>(&self, path: &'a [String]) -> &'a [String] {
        (0..=path.len()).rev().map(|len| &path[..len]).find(|path| self.modules.contains_key(*path)).unwrap()
    }

    /// What a name of the crate's root stands for, if the root only re-exports it.
    pub fn reexport(&self, name: &str) -> Option<Path> {
        let (_, path) = self.modules[&Path::new()].imports.iter().find(|(imported, _)| imported == name)?;
        self.absolute(&[], path)
    }

    /// Where the type that `module` calls `path` is defined, if in this crate.
    pub fn definition(&self, module: &[String], path: &[String]) -> Option<Path> {
        self.follow(module, path, IMPORTS_FOLLOWED_MAX)
    }

    fn follow(&self, module: &[String], path: &[String], imports_left: usize) -> Option<Path> {
        let full = self.absolute(module, path).unwrap_or_else(|| [module, path].concat());
        let module = self.module_on(&full);
        let (name, rest) = full[module.len()..].split_first()?;
        let Module { types, imports, .. } = &self.modules[module];
        if types.contains(name) {
            return Some(full);
        }
        let named =
            imports.iter().filter(|import| import.0 == *name).map(|import| [&import.1, rest].concat());
        let globs = imports.iter().filter(|import| import.0 == "*");
        let mut candidates = named.chain(globs.map(|import| [&import.1, &full[module.len()..]].concat()));
        candidates.find_map(|path| self.follow(module, &path, imports_left.checked_sub(1)?))
    }
}

struct Parser<'a> {
    read: &'a dyn Fn(&str) -> Option<String>,
    modules: BTreeMap<Path, Module>,
    current: Path,
}

impl Parser<'_> {
    fn module(&mut self) -> &mut Module {
        self.modules.entry(self.current.clone()).or_default()
    }

    fn visit_source(&mut self, file: &str, source: &str) {
        self.module().file = file.into();
        self.visit_file(&syn::parse_file(source).unwrap_or_else(|error| panic!("{file}: {error}")));
    }

    fn add_use(&mut self, mut path: Path, tree: &syn::UseTree) {
        let (ident, name) = match tree {
            syn::UseTree::Path(tree) => {
                path.push(tree.ident.to_string());
                return self.add_use(path, &tree.tree);
            }
            syn::UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.add_use(path.clone(), tree));
            }
            syn::UseTree::Glob(_) => {
                self.module().paths.insert([&path[..], &["*".into()]].concat());
                return self.module().imports.push(("*".into(), path));
            }
            syn::UseTree::Name(tree) => (&tree.ident, None),
            syn::UseTree::Rename(tree) => (&tree.ident, Some(tree.rename.to_string())),
        };
        if ident != "self" {
            path.push(ident.to_string());
        }
        self.module().paths.insert(path.clone());
        self.module().imports.push((name.unwrap_or_else(|| path[path.len() - 1].clone()), path));
    }

    /// A macro's input has no grammar, so every `a::b` in it counts.
    fn add_tokens(&mut self, tokens: TokenStream) {
        let (mut path, mut colons) = (Path::new(), 0);
        for token in tokens {
            match token {
                TokenTree::Punct(mark) if mark.as_char() == ':' => {
                    colons += 1;
                    continue;
                }
                TokenTree::Ident(ident) if colons == 2 && !path.is_empty() => {
                    self.module().paths.insert([&path[..], &[ident.to_string()]].concat());
                    path.push(ident.to_string());
                }
                TokenTree::Ident(ident) => path = vec![ident.to_string()],
                TokenTree::Group(group) => self.add_tokens(group.stream()),
                _ => path.clear(),
            }
            colons = 0;
        }
    }
}

fn is_for_tests(attributes: &[syn::Attribute]) -> bool {
    let conditions = attributes.iter().filter(|attribute| attribute.path().is_ident("cfg"));
    conditions
        .map(|attribute| attribute.meta.require_list().unwrap().tokens.to_string().replace(' ', ""))
        .any(|condition| condition == "test" || condition.starts_with("all(test,"))
}

fn segments(path: &syn::Path) -> Path {
    path.segments.iter().map(|segment| segment.ident.to_string()).collect()
}

/// Overrides the visits of these nodes, to pass over those under `cfg(test)`.
macro_rules! unless_for_tests {
    ($($visit:ident: $node:ident),* $(,)?) => {$(
        fn $visit(&mut self, node: &syn::$node) {
            if !is_for_tests(&node.attrs) {
                visit::$visit(self, node);
            }
        }
    )*};
}

impl Visit<'_> for Parser<'_> {
    unless_for_tests! {
        visit_item_fn: ItemFn, visit_item_const: ItemConst, visit_item_static: ItemStatic,
        visit_item_macro: ItemMacro, visit_item_struct: ItemStruct, visit_item_enum: ItemEnum,
        visit_item_type: ItemType, visit_item_trait: ItemTrait, visit_impl_item_fn: ImplItemFn,
        visit_trait_item_fn: TraitItemFn, visit_field: Field, visit_variant: Variant,
        visit_field_value: FieldValue, visit_arm: Arm, visit_local: Local, visit_stmt_macro: StmtMacro,
        visit_expr_if: ExprIf, visit_expr_block: ExprBlock, visit_expr_call: ExprCall,
        visit_expr_method_call: ExprMethodCall, visit_expr_return: ExprReturn,
    }

    fn visit_item(&mut self, item: &syn::Item) {
        if let syn::Item::Struct(syn::ItemStruct { ident, .. })
        | syn::Item::Enum(syn::ItemEnum { ident, .. })
        | syn::Item::Union(syn::ItemUnion { ident, .. })
        | syn::Item::Type(syn::ItemType { ident, .. }) = item
        {
            self.module().types.insert(ident.to_string());
        }
        visit::visit_item(self, item);
    }

    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        if is_for_tests(&item.attrs) {
            return self.module().test_modules.push(item.ident.to_string());
        }
        let outer_file = self.module().file.clone();
        self.current.push(item.ident.to_string());
        if item.content.is_some() {
            self.module().file = outer_file;
            visit::visit_item_mod(self, item);
        } else {
            let stem = self.current.join("/");
            let files = [format!("{stem}.rs"), format!("{stem}/mod.rs")];
            let found = files.iter().find_map(|file| Some((file, (self.read)(file)?)));
            let (file, source) = found.unwrap_or_else(|| panic!("the module {stem} has no file"));
            self.visit_source(file, &source);
        }
        self.current.pop();
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        if !is_for_tests(&item.attrs) {
            self.add_use(Path::new(), &item.tree);
        }
    }

    fn visit_item_impl(&mut self, item: &syn::ItemImpl) {
        if !is_for_tests(&item.attrs) {
            if let syn::Type::Path(implemented) = &*item.self_ty {
                self.module().impls.push(segments(&implemented.path));
            }
            visit::visit_item_impl(self, item);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        // A lone name is no module, though a variable may be called like one.
        if path.segments.len() > 1 {
            self.module().paths.insert(segments(path));
        }
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        self.add_tokens(call.tokens.clone());
    }

    /// `pub(in crate::a)` imports nothing.
    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}
