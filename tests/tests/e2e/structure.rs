//! The shape of the source: no modules use each other in a circle, and the hub's core is a one-way pipeline.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use spokesync_tests::repository;
use syn::{Attribute, Item, UseTree, Visibility, visit::Visit};

/// The names from a crate's root down to a module or an item.
type Names = Vec<String>;

/// The modules of one crate, without its tests.
#[derive(Default)]
struct Crate {
    modules: BTreeMap<Names, Vec<Item>>,
}

/// The paths that some code names, each with the name that a `use` gives it.
#[derive(Default)]
struct Paths {
    found: Vec<(Names, Option<String>)>,
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    attributes
        .iter()
        .filter_map(|own| own.meta.require_list().ok())
        .any(|own| own.tokens.to_string() == "test")
}

impl Paths {
    fn of(items: &[Item]) -> Vec<(Names, Option<String>)> {
        let mut paths = Self::default();
        items.iter().for_each(|item| paths.visit_item(item));
        paths.found
    }

    fn add_tree(&mut self, start: &[String], tree: &UseTree) {
        let with = |name: &syn::Ident| [start, &[name.to_string()]].concat();
        match tree {
            UseTree::Path(path) => self.add_tree(&with(&path.ident), &path.tree),
            UseTree::Name(name) => self.found.push((with(&name.ident), Some(name.ident.to_string()))),
            UseTree::Rename(name) => self.found.push((with(&name.ident), Some(name.rename.to_string()))),
            UseTree::Glob(_) => self.found.push((start.to_vec(), None)),
            UseTree::Group(group) => group.items.iter().for_each(|tree| self.add_tree(start, tree)),
        }
    }
}

impl Visit<'_> for Paths {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_tree(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.found.push((path.segments.iter().map(|segment| segment.ident.to_string()).collect(), None));
        syn::visit::visit_path(self, path);
    }

    fn visit_item_mod(&mut self, _: &syn::ItemMod) {}

    fn visit_visibility(&mut self, _: &Visibility) {}
}

impl Crate {
    /// `read` returns the text of a file, by its path from the crate's `src`.
    fn parse(read: impl Fn(&Path) -> Option<String>) -> Self {
        let mut own = Self::default();
        let mut open = vec![(Names::new(), read(Path::new("lib.rs")).unwrap())];
        while let Some((module, text)) = open.pop() {
            let items = syn::parse_file(&text).unwrap().items;
            for name in children(&items) {
                let child = [&module[..], &[name]].concat();
                let path = child.join("/");
                let text =
                    read(format!("{path}.rs").as_ref()).or_else(|| read(format!("{path}/mod.rs").as_ref()));
                open.push((child, text.unwrap()));
            }
            own.modules.insert(module, items);
        }
        own
    }

    fn read(folder: &str) -> Self {
        Self::parse(|path| fs::read_to_string(repository().join(folder).join("src").join(path)).ok())
    }

    /// The module that defines what `path` means in `module`. Returns `None` for anything of another crate.
    fn resolve(&self, module: &Names, path: &[String]) -> Option<Names> {
        let (first, rest) = path.split_first()?;
        let child = [&module[..], std::slice::from_ref(first)].concat();
        let next = match first.as_str() {
            "crate" => Names::new(),
            "self" => module.clone(),
            "super" => module[..module.len() - 1].to_vec(),
            _ if self.modules.contains_key(&child) => child,
            _ => {
                let uses = self.modules[module].iter().filter(|item| matches!(item, Item::Use(_)));
                let imports = Paths::of(&Vec::from_iter(uses.cloned()));
                let import = imports
                    .into_iter()
                    .find(|(origin, name)| origin.len() > 1 && name.as_ref() == Some(first));
                return import.map_or(Some(module.clone()), |(origin, _)| self.resolve_from(module, &origin));
            }
        };
        if rest.is_empty() { Some(next) } else { self.resolve(&next, rest) }
    }

    /// Like `resolve`, but only for a path that starts within the crate.
    fn resolve_from(&self, module: &Names, path: &[String]) -> Option<Names> {
        let first = path.first()?;
        let is_inside = ["crate", "self", "super"].contains(&first.as_str())
            || path.len() > 1 && self.modules.contains_key(&[&module[..], &path[..1]].concat());
        if is_inside { self.resolve(module, path) } else { None }
    }

    /// Each pair of sibling modules of which the first, or something in it, uses something in the second. A module
    /// and those inside it are one whole, and may use each other.
    fn uses(&self) -> BTreeSet<(Names, Names)> {
        let mut uses = BTreeSet::new();
        for (module, items) in &self.modules {
            for used in Paths::of(items).iter().filter_map(|(path, _)| self.resolve_from(module, path)) {
                if let Some(fork) = module.iter().zip(&used).position(|(one, other)| one != other) {
                    uses.insert((module[..=fork].to_vec(), used[..=fork].to_vec()));
                }
            }
        }
        uses
    }

    /// The uses that are part of some cycle, or lie between two.
    fn cycles(&self) -> Vec<String> {
        let mut uses = self.uses();
        loop {
            let (users, used): (BTreeSet<_>, BTreeSet<_>) = uses.iter().cloned().unzip();
            let before = uses.len();
            uses.retain(|(from, to)| used.contains(from) && users.contains(to));
            if uses.len() == before {
                return uses
                    .iter()
                    .map(|(from, to)| format!("{} uses {}", from.join("::"), to.join("::")))
                    .collect();
            }
        }
    }
}

/// The modules that these items declare with files of their own, in that order.
fn children(items: &[Item]) -> impl Iterator<Item = String> {
    items.iter().filter_map(|item| match item {
        Item::Mod(module) if module.content.is_none() && !is_for_tests(&module.attrs) => {
            Some(module.ident.to_string())
        }
        _ => None,
    })
}

/// The last name in a type, such as `Arc` in `std::sync::Arc<str>`.
fn name_of(kind: &syn::Type) -> Option<String> {
    let syn::Type::Path(path) = kind else { return None };
    Some(path.path.segments.last()?.ident.to_string())
}

#[test]
fn a_cycle_is_found_through_a_re_export_and_an_inline_path() {
    let with_b = |b: &str| {
        let files = [
            ("lib.rs", "mod a; mod b; pub use a::Thing;"),
            ("a/mod.rs", "mod inner; pub use inner::Thing;"),
            ("a/inner.rs", "pub struct Thing(crate::b::Other);"),
            ("b.rs", b),
        ];
        Crate::parse(|path| Some(files.iter().find(|(own, _)| Path::new(own) == path)?.1.into())).cycles()
    };
    assert_eq!(with_b("use super::Thing; pub struct Other;"), ["a uses b", "b uses a"]);
    assert_eq!(with_b("pub struct Other; #[cfg(test)] mod tests { use crate::Thing; }"), [""; 0]);
}

#[test]
fn no_modules_use_each_other_in_a_circle() {
    let folders = ["hub", "hub/core", "agent", "cli"];
    let cycles = folders.map(|folder| Crate::read(folder).cycles());
    assert!(cycles.iter().all(Vec::is_empty), "{:#?}", BTreeMap::from_iter(folders.iter().zip(&cycles)));
}

#[test]
fn each_part_of_the_hubs_core_reads_only_those_before_it() {
    let core = Crate::read("hub/core");
    let order = Vec::from_iter(children(&core.modules[&Names::new()]));
    let place = |module: &Names| order.iter().position(|name| *name == module[0]);
    let backwards = Vec::from_iter(core.uses().into_iter().filter(|(from, to)| place(from) < place(to)));
    assert_eq!(backwards, []);
}

#[test]
fn the_parts_of_the_hubs_core_keep_their_state_private_and_one_file_wires_them() {
    let core = Crate::read("hub/core");
    let items =
        || core.modules.iter().flat_map(|(module, items)| items.iter().map(move |item| (module, item)));
    let structs =
        || items().filter_map(|(_, item)| if let Item::Struct(own) = item { Some(own) } else { None });
    let hub = structs().find(|own| own.ident == "Hub").unwrap();
    let parts = BTreeSet::from_iter(hub.fields.iter().filter_map(|field| name_of(&field.ty)));
    let parts = Vec::from_iter(structs().filter(|own| parts.contains(&own.ident.to_string())));
    assert!(parts.len() > 10);
    for part in parts {
        assert!(
            part.fields.iter().all(|field| matches!(field.vis, Visibility::Inherited)),
            "{} has a public field",
            part.ident
        );
    }
    let is_of_the_hub = |item: &Item| matches!(item, Item::Impl(own) if name_of(&own.self_ty).is_some_and(|name| name == "Hub"));
    let homes = BTreeSet::from_iter(
        items().filter(|(_, item)| is_of_the_hub(item)).map(|(module, _)| module.join("::")),
    );
    assert_eq!(homes, ["hub".to_owned()].into());
}
