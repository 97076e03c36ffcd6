//! Reads C headers through bindgen, and compares their declarations with ours by how they are passed.

use std::collections::HashMap;
use std::path::PathBuf;

use syn::{Expr, FnArg, ForeignItem, Item, Lit, ReturnType, Type};

/// What a type is to the calling convention, and what a pointer leads to.
#[derive(Debug)]
enum Passed {
    Integer {
        bytes: usize,
    },
    Float,
    Pointer(Box<Passed>),
    /// A structure, or void. Those with fields that we touch have layout tests.
    Opaque,
}

impl Passed {
    fn stands_for(&self, theirs: &Self) -> bool {
        match (self, theirs) {
            (Self::Integer { bytes: ours }, Self::Integer { bytes: theirs }) => ours == theirs,
            // A device address.
            (Self::Integer { bytes: 8 }, Self::Pointer(to)) => matches!(**to, Self::Opaque),
            (Self::Pointer(ours), Self::Pointer(theirs)) => ours.stands_for(theirs),
            (Self::Float, Self::Float) | (Self::Opaque, Self::Opaque) => true,
            _ => false,
        }
    }
}

/// What some C source declares.
#[derive(Default)]
pub struct Bindings {
    aliases: HashMap<String, Type>,
    constants: HashMap<String, i64>,
    /// The parameters, and then the result.
    functions: HashMap<String, Vec<Type>>,
}

impl Bindings {
    pub fn of(source: &str, include_folders: &[PathBuf]) -> Self {
        let generated = bindgen::builder()
            .header_contents("vendor.h", source)
            .clang_args(include_folders.iter().map(|folder| format!("-I{}", folder.display())))
            .prepend_enum_name(false)
            .generate_comments(false)
            .layout_tests(false)
            .formatter(bindgen::Formatter::None)
            .generate()
            .expect("the headers parse");
        let mut bindings = Self::default();
        for item in syn::parse_file(&generated.to_string()).expect("bindgen writes Rust").items {
            bindings.add(item);
        }
        bindings
    }

    fn add(&mut self, item: Item) {
        match item {
            Item::Type(alias) => {
                self.aliases.insert(alias.ident.to_string(), *alias.ty);
            }
            // bindgen writes `typedef enum a {...} b` as `pub use self::a as b`.
            Item::Use(syn::ItemUse { tree: syn::UseTree::Path(path), .. }) => {
                if let syn::UseTree::Rename(syn::UseRename { ident, rename, .. }) = *path.tree {
                    self.aliases.insert(rename.to_string(), syn::parse_quote!(#ident));
                }
            }
            Item::Const(constant) => {
                if let Expr::Lit(syn::ExprLit { lit: Lit::Int(value), .. }) = *constant.expr {
                    self.constants
                        .extend(value.base10_parse().map(|value| (constant.ident.to_string(), value)));
                }
            }
            Item::ForeignMod(block) => {
                for item in block.items {
                    let ForeignItem::Fn(syn::ForeignItemFn { sig, .. }) = item else { continue };
                    let parameters = sig.inputs.into_iter().filter_map(|input| match input {
                        FnArg::Typed(parameter) => Some(*parameter.ty),
                        FnArg::Receiver(_) => None,
                    });
                    self.functions
                        .insert(sig.ident.to_string(), parameters.chain([result(sig.output)]).collect());
                }
            }
            _ => {}
        }
    }

    pub fn constant(&self, name: &str) -> Option<i64> {
        self.constants.get(name).copied()
    }

    /// Checks that a call through the Rust function type `ours` suits the C function `name`.
    pub fn check(&self, name: &str, ours: &str) -> Result<(), String> {
        let theirs = self.functions.get(name).ok_or_else(|| format!("{name} is not declared"))?;
        let ours: syn::TypeBareFn = syn::parse_str(ours).expect("a table holds function types");
        let ours: Vec<_> =
            ours.inputs.into_iter().map(|input| input.ty).chain([result(ours.output)]).collect();
        let [ours, theirs] =
            [&ours, theirs].map(|types| types.iter().map(|it| self.passed(it)).collect::<Vec<_>>());
        if ours.len() == theirs.len()
            && ours.iter().zip(&theirs).all(|(ours, theirs)| ours.stands_for(theirs))
        {
            Ok(())
        } else {
            Err(format!("{name} is {theirs:?}, and we declare {ours:?}"))
        }
    }

    fn passed(&self, of: &Type) -> Passed {
        let name = match of {
            Type::Ptr(pointer) => return Passed::Pointer(Box::new(self.passed(&pointer.elem))),
            Type::Path(path) => path.path.segments.last().expect("a path has a name").ident.to_string(),
            _ => return Passed::Opaque,
        };
        match name.as_str() {
            "i8" | "u8" | "c_char" | "c_uchar" => Passed::Integer { bytes: 1 },
            "i32" | "u32" | "c_int" | "c_uint" => Passed::Integer { bytes: 4 },
            "i64" | "u64" | "usize" | "c_long" | "c_ulong" | "c_ulonglong" => Passed::Integer { bytes: 8 },
            "f32" => Passed::Float,
            _ => self.aliases.get(&name).map_or(Passed::Opaque, |alias| self.passed(alias)),
        }
    }
}

fn result(output: ReturnType) -> Type {
    match output {
        ReturnType::Type(_, result) => *result,
        ReturnType::Default => syn::parse_quote!(()),
    }
}

/// The C form of a Cython declaration file's types, and of those of its functions that `is_wanted`.
pub fn c_from_cython(declarations: &str, is_wanted: impl Fn(&str) -> bool) -> String {
    let translate = |line: &str| {
        let words: Vec<_> = line.trim().trim_end_matches(':').split(' ').collect();
        match words[..] {
            ["cdef" | "ctypedef", "enum", name] => Some(format!("typedef int {name};\n")),
            ["cdef" | "ctypedef", "struct", name] => Some(format!("typedef struct {name} {name};\n")),
            ["ctypedef", target, "*", name] => Some(format!("typedef {target} *{name};\n")),
            ["cdef", _, call, ..] if is_wanted(call.split('(').next()?) => {
                Some(format!("{};\n", &line["cdef ".len()..=line.rfind(')')?]))
            }
            _ => None,
        }
    };
    declarations.lines().filter_map(translate).collect()
}

#[test]
fn a_wrong_declaration_is_seen() {
    let bindings = Bindings::of("typedef struct s *handle; int f(handle *made, unsigned long bytes);", &[]);
    let check = |ours| bindings.check("f", &format!("unsafe extern \"C\" fn{ours}"));
    assert_eq!(check("(*mut *mut c_void, usize) -> i32"), Ok(()));
    for wrong in [
        "(*mut *mut c_void, u32) -> i32",
        "(*mut c_void, usize) -> i32",
        "(*mut i32, usize) -> i32",
        "(usize, *mut *mut c_void) -> i32",
        "(*mut *mut c_void) -> i32",
        "(*mut *mut c_void, usize)",
    ] {
        assert!(check(wrong).is_err(), "{wrong}");
    }
}
