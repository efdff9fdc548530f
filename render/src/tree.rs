//! Builds an artifact from untrusted names and contents. No link is ever made on disk, so no path can
//! leave the folder.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::{self, BufRead, BufReader, Read},
};

use anyhow::{Context, bail, ensure};
use flate2::read::MultiGzDecoder;
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use spokesync_proto::Digest;
use tar::EntryType;
use tempfile::TempDir;

use crate::{
    artifact::{Artifact, Gap, parent, prefix, resolve, under},
    references::references,
    workspace::scratch,
    yaml,
};

pub const IGNORE_FILE: &str = ".sourceignore";
const MAX_PATH_BYTES: usize = 1024;
/// How many links may lead through one another.
pub(crate) const LINK_DEPTH: usize = 8;
const USUAL_FILES: [&str; 5] = ["any.yaml", "any.yml", "any.json", "kustomization.yaml", "Chart.yaml"];
const LFS_POINTER: &[u8] = b"version https://git-lfs.github.com/spec/v1";
const MAX_LFS_POINTER_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub download_bytes: u64,
    pub unpacked_bytes: u64,
    pub entries: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { download_bytes: 100 << 20, unpacked_bytes: 500 << 20, entries: 100_000 }
    }
}

impl Limits {
    pub(crate) fn check_download(&self, bytes: u64) -> anyhow::Result<()> {
        ensure!(
            bytes <= self.download_bytes,
            "it is larger than the {} MiB that may be downloaded",
            self.download_bytes >> 20
        );
        Ok(())
    }

    pub(crate) fn check_entries(&self, entries: usize) -> anyhow::Result<()> {
        ensure!(entries <= self.entries, "it has more than {} entries", self.entries);
        Ok(())
    }

    /// The limit on the size of a tar archive: the unpacked size, plus room for each entry's header.
    pub(crate) fn tar_bytes(&self) -> u64 {
        self.unpacked_bytes + 3 * MAX_PATH_BYTES as u64 * self.entries as u64
    }
}

pub struct Tree {
    folder: TempDir,
    limits: Limits,
    /// The path of each file, with whether the file is executable.
    files: BTreeMap<String, bool>,
    /// The paths of the git submodules that are not fetched.
    submodules: BTreeSet<String>,
    /// The target of each link, by the link's path. `None` means that the link leads outside the tree.
    links: BTreeMap<String, Option<String>>,
    entries: usize,
    bytes: u64,
}

fn checked(name: &str) -> anyhow::Result<String> {
    ensure!(name.len() <= MAX_PATH_BYTES, "a path is longer than {MAX_PATH_BYTES} bytes");
    let leaves = || format!("the path {name:?} leaves the tree");
    ensure!(!name.split('/').any(|part| part == ".."), leaves());
    resolve("", name).with_context(leaves)
}

impl Tree {
    pub fn new(limits: Limits) -> anyhow::Result<Self> {
        Ok(Self {
            folder: scratch()?,
            limits,
            files: BTreeMap::new(),
            submodules: BTreeSet::new(),
            links: BTreeMap::new(),
            entries: 0,
            bytes: 0,
        })
    }

    fn count(&mut self) -> anyhow::Result<()> {
        self.entries += 1;
        self.limits.check_entries(self.entries)
    }

    pub fn add(&mut self, name: &str, content: impl Read, is_executable: bool) -> anyhow::Result<()> {
        let path = checked(name)?;
        self.count()?;
        let room = self.limits.unpacked_bytes - self.bytes;
        let write = || {
            fs::create_dir_all(self.folder.path().join(parent(&path)))?;
            io::copy(&mut content.take(room + 1), &mut File::create(self.folder.path().join(&path))?)
        };
        let written = write().with_context(|| format!("cannot unpack {path:?}"))?;
        ensure!(written <= room, "it unpacks to more than {} MiB", self.limits.unpacked_bytes >> 20);
        self.bytes += written;
        self.files.insert(path, is_executable);
        Ok(())
    }

    pub fn add_link(&mut self, name: &str, target: &str) -> anyhow::Result<()> {
        let path = checked(name)?;
        self.links.insert(path.clone(), resolve(parent(&path), target));
        self.count()
    }

    pub fn add_unfetched_submodule(&mut self, name: &str) -> anyhow::Result<()> {
        self.submodules.insert(checked(name)?);
        self.count()
    }

    /// Unpacks a tar archive, gzipped or not, into `folder`. `strips_top` removes the top folder from each path, as a
    /// chart's archive needs.
    pub fn unpack(&mut self, folder: &str, archive: impl Read, strips_top: bool) -> anyhow::Result<()> {
        let mut archive = BufReader::new(archive);
        let is_gzipped = archive.fill_buf()?.starts_with(&[0x1f, 0x8b]);
        let archive: Box<dyn Read> =
            if is_gzipped { Box::new(MultiGzDecoder::new(archive)) } else { Box::new(archive) };
        let place = |name: &[u8]| {
            let path = checked(str::from_utf8(name).ok().context("a path is not UTF-8")?)?;
            let path = if strips_top { path.split_once('/').map_or("", |(_, rest)| rest) } else { &path };
            anyhow::Ok(prefix(folder) + path)
        };
        let mut archive = tar::Archive::new(archive.take(self.limits.tar_bytes()));
        // The library reads long names into memory, however long. Raw entries are read here, with a limit.
        let mut long = LongNames::default();
        for entry in archive.entries()?.raw(true) {
            let mut entry = entry.context("it is not a tar archive, or is cut")?;
            let kind = entry.header().entry_type();
            if long.read(kind, &mut entry)? {
                self.count()?;
                continue;
            }
            let LongNames { path, link } = std::mem::take(&mut long);
            let path = place(&path.unwrap_or_else(|| entry.header().path_bytes().into()))?;
            let link = link.or_else(|| entry.header().link_name_bytes().map(Vec::from)).unwrap_or_default();
            let target = match kind {
                EntryType::Regular | EntryType::Continuous => {
                    let is_executable = entry.header().mode()? & 0o100 != 0;
                    self.add(&path, entry, is_executable)?;
                    continue;
                }
                EntryType::Directory => None,
                EntryType::Symlink => Some(resolve(parent(&path), &String::from_utf8_lossy(&link))),
                EntryType::Link => Some(place(&link).ok()),
                _ => bail!("{path:?} is a device, or another special file"),
            };
            self.count()?;
            if let Some(target) = target {
                self.links.insert(path, target);
            }
        }
        Ok(())
    }

    /// Replaces each link with a copy of its target. A link to a folder is copied only after the links in that folder,
    /// so links that form a cycle are left over. Returns the target of each link to a folder that was copied.
    fn copy_links(&mut self) -> anyhow::Result<BTreeMap<String, String>> {
        let mut folders = BTreeMap::new();
        for _ in 0..LINK_DEPTH {
            let pending = self.links.clone();
            for link in pending.keys() {
                let Some(Some(target)) = self.links.get(link).cloned() else { continue };
                // A copy would lack what the submodule has, so the link stays a gap.
                if self.submodules.iter().any(|submodule| submodule.starts_with(&prefix(&target))) {
                    continue;
                }
                if under(&pending, &target).next().is_some() {
                    continue;
                }
                let mut originals = Vec::from_iter(under(&self.files, &target).map(String::from));
                if self.files.contains_key(&target) {
                    originals.push(target.clone());
                } else if !originals.is_empty() {
                    folders.insert(link.clone(), target.clone());
                }
                for original in &originals {
                    let content = File::open(self.folder.path().join(original))?;
                    let is_executable = self.files[original];
                    self.add(&format!("{link}/{}", &original[target.len()..]), content, is_executable)?;
                    self.links.remove(link);
                }
            }
        }
        Ok(folders)
    }

    /// Returns the rules of the `.sourceignore` files that the tree has so far, followed by the rules in `more`.
    pub fn ignore_rules(&self, more: &str) -> anyhow::Result<Rules> {
        let mut rules = Vec::new();
        for path in self.files.keys().filter(|path| path.rsplit('/').next() == Some(IGNORE_FILE)) {
            let bytes = fs::read(self.folder.path().join(path))?;
            ensure!(
                bytes.len() <= 64 * 1024 && rules.len() < 100,
                "{path}: there may be 100 such files, of 64 KiB each"
            );
            rules.push((prefix(parent(path)), Rules::compile(path, &yaml::text(path, &bytes)?)?));
        }
        rules.sort_by_key(|(folder, _)| folder.len());
        rules.push((String::new(), Rules::compile("spec.ignore", &format!(".git/\n{more}"))?));
        Ok(Rules(rules))
    }

    /// Turns the tree into an artifact, without the files that are ignored. `ignore` is the Source's `spec.ignore`.
    /// With `None` nothing is ignored, which is for a chart, as that has rules of its own.
    pub fn finish(mut self, ignore: Option<&str>) -> anyhow::Result<Artifact> {
        let originals = self.copy_links()?;
        let rules = ignore.map(|more| self.ignore_rules(more)).transpose()?.unwrap_or(Rules(Vec::new()));
        for (ignored, _) in self.files.extract_if(.., |path, _| rules.ignore(path)) {
            fs::remove_file(self.folder.path().join(ignored))?;
        }
        let links = self.links.into_keys().map(|link| (link, Gap::Link));
        let submodules = self.submodules.into_iter().map(|submodule| (submodule, Gap::Submodule));
        // A link or a submodule can stand for a folder, and the rules can let some files of that folder through.
        let is_ignored = |path: &str| USUAL_FILES.iter().all(|file| rules.ignore(&format!("{path}/{file}")));
        let gaps = links.chain(submodules).filter(|(path, _)| !is_ignored(path));
        let mut artifact = Artifact {
            gaps: gaps.collect(),
            originals,
            folder: self.folder,
            files: BTreeMap::new(),
            references: BTreeMap::new(),
            digest: Digest::default(),
            size: 0,
        };
        for (path, is_executable) in self.files {
            index(&mut artifact, path, is_executable)?;
        }
        Ok(artifact)
    }
}

/// Adds a file to the artifact. It reads the file once, and records all that must later be known without a read:
/// digests, size, references, and whether the file is a Git LFS pointer.
fn index(artifact: &mut Artifact, path: String, is_executable: bool) -> anyhow::Result<()> {
    artifact.digest =
        Digest::of_parts([artifact.digest.as_bytes(), path.as_bytes(), &[is_executable.into()]]);
    let mut file = File::open(artifact.on_disk(&path))?;
    let mut block = Vec::new();
    let mut file_digest = Digest::of(&path);
    while (&mut file).take(1 << 20).read_to_end(&mut block)? > 0 {
        artifact.digest = Digest::of_parts([artifact.digest.as_bytes(), &block]);
        artifact.size += block.len() as u64;
        file_digest = Digest::of_parts([file_digest.as_bytes(), &block]);
        if block.len() < MAX_LFS_POINTER_BYTES && block.starts_with(LFS_POINTER) {
            artifact.gaps.insert(path.clone(), Gap::LfsPointer);
        }
        let named = references(&path, &block);
        if !named.is_empty() {
            artifact.references.entry(path.clone()).or_default().extend(named);
        }
        block.clear();
    }
    artifact.files.insert(path, file_digest);
    Ok(())
}

/// The long path and link target of a tar entry, which come in extension entries before it.
#[derive(Default)]
struct LongNames {
    path: Option<Vec<u8>>,
    link: Option<Vec<u8>>,
}

impl LongNames {
    /// Takes the names from an extension entry. Returns whether `entry` is an extension entry, and so not a file.
    fn read(&mut self, kind: EntryType, entry: &mut impl Read) -> anyhow::Result<bool> {
        let is_about_the_next =
            matches!(kind, EntryType::GNULongName | EntryType::GNULongLink | EntryType::XHeader);
        let mut bytes = Vec::new();
        entry.take(if is_about_the_next { 64 * 1024 } else { 0 }).read_to_end(&mut bytes)?;
        let name = || bytes.split(|byte| *byte == 0).next().map(Vec::from);
        match kind {
            EntryType::GNULongName => self.path = name(),
            EntryType::GNULongLink => self.link = name(),
            _ => {
                for extension in tar::PaxExtensions::new(&bytes) {
                    let extension = extension.context("it has a malformed header")?;
                    match extension.key_bytes() {
                        b"path" => self.path = Some(extension.value_bytes().into()),
                        b"linkpath" => self.link = Some(extension.value_bytes().into()),
                        _ => {}
                    }
                }
            }
        }
        Ok(is_about_the_next || kind == EntryType::XGlobalHeader)
    }
}

/// Sets of ignore rules, each with the prefix of the paths that it applies to. The last set that matches a path
/// decides.
pub struct Rules(Vec<(String, Gitignore)>);

impl Rules {
    /// Reads the rules in the file `name` in `folder`. Without that file there are no rules.
    pub fn of_file(artifact: &Artifact, folder: &str, name: &str) -> anyhow::Result<Self> {
        let path = prefix(folder) + name;
        if !artifact.is_file(&path) {
            return Ok(Self(Vec::new()));
        }
        let rules = Self::compile(&path, &yaml::text(&path, &artifact.read(&path)?)?)?;
        Ok(Self(vec![(prefix(folder), rules)]))
    }

    fn compile(name: &str, text: &str) -> anyhow::Result<Gitignore> {
        let mut builder = GitignoreBuilder::new(".");
        for (index, line) in text.lines().enumerate() {
            builder.add_line(None, line).with_context(|| format!("{name}:{}", index + 1))?;
        }
        builder.build().with_context(|| name.to_owned())
    }

    pub fn ignore(&self, path: &str) -> bool {
        let verdict = |(prefix, rules): &(String, Gitignore)| {
            let found =
                rules.matched_path_or_any_parents(path.strip_prefix(prefix)?.trim_start_matches('/'), false);
            (!found.is_none()).then(|| found.is_ignore())
        };
        self.0.iter().rev().find_map(verdict).unwrap_or(false)
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// Builds a tar archive. Each entry is a path and its content, where `-> TARGET` makes a link and `device` a
    /// device.
    fn tar(entries: &[(&str, &str)]) -> Vec<u8> {
        let mut builder = tar::Builder::new(Vec::new());
        for (path, content) in entries {
            let mut header = tar::Header::new_gnu();
            let link = content.strip_prefix("-> ");
            let plain = if *content == "device" { EntryType::Char } else { EntryType::Regular };
            header.set_entry_type(if link.is_some() { EntryType::Symlink } else { plain });
            header.set_link_name_literal(link.unwrap_or_default()).unwrap();
            header.set_mode(0o644);
            let content = if link.is_some() { "" } else { content };
            header.set_size(content.len() as u64);
            if path.len() > 100 {
                builder.append_data(&mut header, path, content.as_bytes()).unwrap();
                continue;
            }
            header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
            header.set_cksum();
            builder.append(&header, content.as_bytes()).unwrap();
        }
        builder.into_inner().unwrap()
    }

    fn unpack(entries: &[(&str, &str)], limits: Limits, ignore: &str) -> anyhow::Result<Artifact> {
        let mut tree = Tree::new(limits)?;
        tree.unpack("", &tar(entries)[..], false)?;
        tree.finish(Some(ignore))
    }

    pub fn artifact(entries: &[(&str, &str)]) -> Artifact {
        unpack(entries, Limits::default(), "").unwrap()
    }

    #[test]
    fn what_leaves_the_tree_or_passes_a_limit_fails_the_fetch() {
        let limits = Limits { unpacked_bytes: 1 << 20, entries: 3, ..Limits::default() };
        let big = "x".repeat(600_000);
        for (entries, cause) in [
            (&[("/etc/passwd", "")][..], "leaves the tree"),
            (&[("a/../../b", "")], "leaves the tree"),
            (&[("null", "device")], "is a device"),
            (&[("a", ""), ("b", ""), ("c", ""), ("d", "")], "more than 3 entries"),
            (&[("a", &big), ("b", &big)], "more than 1 MiB"),
            (&[("a", &big), ("b", "-> a")], "more than 1 MiB"),
            (&[(&"long/".repeat(300), "")], "longer than"),
        ] {
            let error = unpack(entries, limits, "").unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn a_link_inside_becomes_a_copy_and_any_other_cannot_be_read() {
        let long = "name".repeat(40);
        let artifact = artifact(&[
            ("base/a.yaml", "a"),
            ("base/b.yaml", "-> a.yaml"),
            ("copy", "-> base"),
            ("odd/out.yaml", "-> ../../secret"),
            ("odd/root", "-> /"),
            ("odd/root/through", "lands inside"),
            ("loop/up", "-> .."),
            (&long, ""),
        ]);
        assert_eq!(artifact.read("copy/b.yaml").unwrap(), b"a");
        assert!(artifact.is_file(&long) && artifact.on_disk("odd/root/through").is_file());
        for path in ["odd/out.yaml", "odd/root/etc/passwd", "loop/up/base/a.yaml"] {
            assert!(artifact.read(path).unwrap_err().to_string().contains("is a link"), "{path}");
        }
        assert!(artifact.files_under("odd", |path| yaml::is_manifest(path)).is_err());
        assert!(artifact.read("../x").unwrap_err().to_string().contains("outside"));
    }

    #[test]
    fn what_is_not_fetched_fails_whatever_would_read_it_and_nothing_else() {
        let build = |ignore| {
            let mut tree = Tree::new(Limits::default()).unwrap();
            let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n";
            let entries = [
                ("app/a.yaml", "a"),
                ("app/logo.png", pointer),
                ("big/b.yaml", pointer),
                ("all/a.yaml", "a"),
                ("alias", "-> all"),
            ];
            tree.unpack("", &tar(&entries)[..], false).unwrap();
            tree.add_unfetched_submodule("all/team").unwrap();
            tree.finish(Some(ignore)).unwrap()
        };
        let manifests = |files: &Artifact, folder| {
            let found = files
                .find("", folder)
                .and_then(|folder| files.files_under(&folder, |path| yaml::is_manifest(path)));
            found.map_or_else(|error| error.to_string(), |paths| paths.join(" "))
        };
        let files = build("");
        assert_eq!(manifests(&files, "app"), "app/a.yaml");
        assert!(files.read("app/logo.png").unwrap_err().to_string().contains("Git LFS"));
        for (folder, cause) in
            [("big", "Git LFS"), ("all", "submodule"), ("all/team/x", "submodule"), ("alias", "is a link")]
        {
            assert!(manifests(&files, folder).contains(cause), "{folder}");
        }
        let ignoring = build("team/");
        assert_eq!(manifests(&ignoring, "all"), "all/a.yaml");
        assert_ne!(ignoring.digest_with_gaps(), files.digest_with_gaps());
        for allow_list in ["/all/*\n!/all/team/\n!a.yaml", "*\n!*/\n!*.yaml"] {
            assert!(manifests(&build(allow_list), "all").contains("submodule"), "{allow_list}");
        }
    }

    #[test]
    fn a_footprint_follows_a_kustomization_out_of_its_folder_even_when_that_is_broken() {
        let footprint = |base, other| {
            let overlay = ("apps/shop/kustomization.yaml", "resources: [\"../../base\", {");
            artifact(&[overlay, ("base/a.yaml", base), ("apps/other/a.yaml", other)]).footprint("./apps/shop")
        };
        assert_eq!(footprint("1", "1"), footprint("1", "2"));
        assert_ne!(footprint("1", "1"), footprint("2", "1"));
    }

    #[test]
    fn a_footprint_covers_every_way_to_name_a_file_elsewhere() {
        let plugin = "apiVersion: builtin\nkind: PatchTransformer\npath: ../far/a b.yaml\n";
        for (path, content) in [
            ("app/kustomization.yaml", "resources:\n- ../far/a b.yaml\n"),
            ("app/kustomization.yaml", "resources: [\"\\x2e./far\"]\n"),
            ("app/kustomization.yaml", "secretGenerator: [{files: ['key=../far/a b.yaml']}]\n"),
            ("app/requirements.yaml", "dependencies: [{repository: 'file://../far'}]\n"),
            ("app/deep/down/plugin.yaml", plugin),
        ] {
            let footprint = |far| artifact(&[(path, content), ("far/a b.yaml", far)]).footprint("app");
            assert_ne!(footprint("1"), footprint("2"), "{content}");
        }
        let plain = artifact(&[("app/a.yaml", "")]);
        assert_ne!(
            plain.footprint("app"),
            artifact(&[("app/a.yaml", ""), ("app/b", "-> /")]).footprint("app")
        );
        assert_ne!(plain.footprint("far/a"), artifact(&[("far", "-> /")]).footprint("far/a"));
    }

    #[test]
    fn a_template_has_the_footprint_of_all_files_only_if_it_may_read_others() {
        let moves_with_others = |template| {
            let footprint = |other| artifact(&[("t.j2", template), ("other", other)]).footprint("t.j2");
            footprint("1") != footprint("2")
        };
        assert_eq!(["{% if included %}", "{%- include name %}"].map(moves_with_others), [false, true]);
    }

    #[test]
    fn the_digest_is_of_what_survives_the_ignore_rules() {
        let entries = [
            (".sourceignore", "\u{feff}*.md\r\n.sourceignore\r\n"),
            (".git/config", ""),
            ("a.md", ""),
            ("kept.md", ""),
            ("docs/.sourceignore", "/b\n"),
            ("docs/b", ""),
            ("b", "1"),
        ];
        let filtered = unpack(&entries, Limits::default(), "!kept.md").unwrap();
        assert_eq!(Vec::from_iter(filtered.files.keys()), ["b", "kept.md"]);
        assert_eq!((filtered.digest, filtered.size), (artifact(&[("kept.md", ""), ("b", "1")]).digest, 1));
        assert_ne!(filtered.digest, artifact(&[("kept.md", "1"), ("b", "")]).digest);
    }
}
