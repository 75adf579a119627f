//! Reads C declarations out of Rust source, ours or bindgen's, and reduces each type to its shape.

use std::collections::BTreeMap;

use syn::ext::IdentExt;
use syn::parse::ParseStream;
use syn::{Expr, Fields, FnArg, ForeignItem, ForeignItemFn, Item, ItemStruct, Lit, Signature, Type};

/// What the ABI sees of a type. Equal shapes have equal sizes, alignments and offsets.
#[derive(Debug, Clone)]
pub enum Shape {
    /// `void`, or a struct whose fields are hidden.
    Opaque,
    /// Enums and `char` have no certain sign.
    Integer {
        bytes: u8,
        signed: Option<bool>,
    },
    Pointer(Box<Shape>),
    Array(Box<Shape>, i128),
    Struct(Vec<(String, Shape)>),
    /// The parameters, and then the result.
    Function(Vec<Shape>),
    Constant(i128),
}

impl PartialEq for Shape {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Opaque, Self::Opaque) => true,
            (Self::Integer { bytes, signed }, Self::Integer { bytes: other_bytes, signed: other_signed }) => {
                bytes == other_bytes && signed.zip(*other_signed).is_none_or(|(a, b)| a == b)
            }
            (Self::Pointer(a), Self::Pointer(b)) => a == b,
            (Self::Array(a, len), Self::Array(b, other_len)) => a == b && len == other_len,
            (Self::Struct(a), Self::Struct(b)) => a == b,
            (Self::Function(a), Self::Function(b)) => a == b,
            (Self::Constant(a), Self::Constant(b)) => a == b,
            _ => false,
        }
    }
}

const ENUM: Shape = Shape::Integer { bytes: 4, signed: None };

#[derive(Clone)]
pub enum Declaration {
    Alias(Type),
    Enum,
    Struct(ItemStruct),
    Function(Signature),
    Constant(Expr),
}

#[derive(Default)]
pub struct Declarations {
    pub items: BTreeMap<String, Declaration>,
    /// The functions without which a table does not load.
    pub required: Vec<String>,
}

impl Declarations {
    pub fn read(&mut self, source: &str) {
        syn::parse_file(source)
            .expect("the source is Rust")
            .items
            .into_iter()
            .for_each(|item| self.add(item));
    }

    fn add(&mut self, item: Item) {
        let (name, declaration) = match item {
            Item::Type(alias) => (alias.ident, Declaration::Alias(*alias.ty)),
            Item::Const(constant) => (constant.ident, Declaration::Constant(*constant.expr)),
            Item::Struct(item) => (item.ident.clone(), Declaration::Struct(item)),
            Item::Fn(function) if function.sig.abi.is_some() => return self.add_function(function.sig),
            // bindgen writes the typedef of an enum as `pub use self::A as B`.
            Item::Use(syn::ItemUse { tree: syn::UseTree::Path(path), .. }) => {
                let syn::UseTree::Rename(syn::UseRename { ident, rename, .. }) = *path.tree else { return };
                (rename, Declaration::Alias(syn::parse_quote!(#ident)))
            }
            Item::ForeignMod(block) => {
                for item in block.items {
                    if let ForeignItem::Fn(function) = item {
                        self.add_function(function.sig);
                    }
                }
                return;
            }
            Item::Macro(item) if item.mac.path.is_ident("table") => {
                return item
                    .mac
                    .parse_body_with(|input: ParseStream| self.add_table(input))
                    .expect("a table");
            }
            Item::Macro(item) if item.mac.path.is_ident("enums") => {
                return item.mac.parse_body_with(|input: ParseStream| self.add_enums(input)).expect("enums");
            }
            _ => return,
        };
        self.items.insert(name.to_string(), declaration);
    }

    fn add_function(&mut self, signature: Signature) {
        let name = signature.ident.to_string();
        self.items.insert(name.trim_start_matches("sim_").to_owned(), Declaration::Function(signature));
    }

    fn add_table(&mut self, input: ParseStream) -> syn::Result<()> {
        input.call(syn::Attribute::parse_outer)?;
        input.parse::<syn::Ident>()?;
        while !input.is_empty() {
            let (section, functions): (syn::Ident, _);
            section = input.parse()?;
            syn::braced!(functions in input);
            while !functions.is_empty() {
                let signature = functions.parse::<ForeignItemFn>()?.sig;
                self.required.extend((section == "required").then(|| signature.ident.to_string()));
                self.add_function(signature);
            }
        }
        Ok(())
    }

    fn add_enums(&mut self, input: ParseStream) -> syn::Result<()> {
        while !input.is_empty() {
            let item: syn::ItemEnum = input.parse()?;
            self.items.insert(item.ident.to_string(), Declaration::Enum);
            for variant in item.variants {
                let (_, value) = variant.discriminant.expect("the macro demands a value");
                self.items.insert(variant.ident.to_string(), Declaration::Constant(value));
            }
        }
        Ok(())
    }

    pub fn shape(&self, name: &str) -> Option<Shape> {
        Some(match self.items.get(name)? {
            Declaration::Alias(target) => self.shape_of(target),
            Declaration::Enum => ENUM,
            Declaration::Constant(value) => Shape::Constant(self.value(value)),
            Declaration::Struct(item) => self.shape_of_struct(item),
            Declaration::Function(signature) => {
                let parameters = signature.inputs.iter().map(|parameter| match parameter {
                    FnArg::Typed(parameter) => self.shape_of(&parameter.ty),
                    FnArg::Receiver(_) => panic!("{name} is a method"),
                });
                let result = match &signature.output {
                    syn::ReturnType::Type(_, result) => self.shape_of(result),
                    syn::ReturnType::Default => Shape::Opaque,
                };
                Shape::Function(parameters.chain([result]).collect())
            }
        })
    }

    fn shape_of_struct(&self, item: &ItemStruct) -> Shape {
        let fields = match &item.fields {
            Fields::Named(fields) => &fields.named,
            // This is how bindgen writes an enum.
            fields => match self.shape_of(&fields.iter().next().expect("a newtype").ty) {
                Shape::Integer { bytes, .. } => return Shape::Integer { bytes, signed: None },
                other => return other,
            },
        };
        let reprs = item.attrs.iter().filter(|attribute| attribute.path().is_ident("repr"));
        let reprs: Vec<_> = reprs.map(|repr| repr.meta.require_list().unwrap().tokens.to_string()).collect();
        assert_eq!(reprs, ["C"], "the layout of {} does not follow from its fields", item.ident);
        let name = |field: &syn::Field| field.ident.as_ref().unwrap().unraw().to_string();
        if name(&fields[0]) == "_unused" {
            return Shape::Opaque;
        }
        let field = |field| (name(field).trim_end_matches('_').to_owned(), self.shape_of(&field.ty));
        Shape::Struct(fields.iter().map(field).collect())
    }

    fn shape_of(&self, of: &Type) -> Shape {
        let pointer = |to| Shape::Pointer(Box::new(to));
        let integer = |bytes, signed| Shape::Integer { bytes, signed: Some(signed) };
        let segment = match of {
            Type::Ptr(to) => return pointer(self.shape_of(&to.elem)),
            Type::Array(array) => {
                return Shape::Array(Box::new(self.shape_of(&array.elem)), self.value(&array.len));
            }
            Type::Tuple(unit) if unit.elems.is_empty() => return Shape::Opaque,
            Type::Path(path) => path.path.segments.last().unwrap(),
            _ => panic!("a kind of type that C does not have"),
        };
        match (segment.ident.to_string().as_str(), &segment.arguments) {
            // The doubles' names for pointers.
            ("Pointer", _) => pointer(Shape::Opaque),
            ("In" | "Out", syn::PathArguments::AngleBracketed(generics)) => match &generics.args[0] {
                syn::GenericArgument::Type(to) => pointer(self.shape_of(to)),
                _ => panic!("a pointer to no type"),
            },
            ("c_void", _) => Shape::Opaque,
            ("c_char" | "u8", _) => Shape::Integer { bytes: 1, signed: None },
            ("c_int" | "i32", _) => integer(4, true),
            ("c_uint" | "u32", _) => integer(4, false),
            ("c_ulong" | "c_ulonglong" | "u64" | "usize", _) => integer(8, false),
            (name, _) => self.shape(name).unwrap_or_else(|| panic!("the type {name} is not declared")),
        }
    }

    fn value(&self, of: &Expr) -> i128 {
        match of {
            Expr::Lit(syn::ExprLit { lit: Lit::Int(number), .. }) => number.base10_parse().unwrap(),
            Expr::Call(newtype) => self.value(&newtype.args[0]),
            Expr::Path(path) => match self.shape(&path.path.require_ident().unwrap().to_string()) {
                Some(Shape::Constant(value)) => value,
                other => panic!("{other:?} is no constant"),
            },
            _ => panic!("a constant is not a plain number"),
        }
    }
}
