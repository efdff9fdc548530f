//! Fetches git repositories with the `git` program. The files come as an archive and nothing is checked out, so a
//! repository's hooks, filters and links have no effect.

use std::{collections::BTreeMap, env, fs, io::Seek, net::SocketAddr, path::Path, time::Duration};

use anyhow::{Context, ensure};
use futures::future::BoxFuture;
use reqwest::Url;
use spokesync_api::{GitRef, GitSource, Signature, VerificationMode};
use spokesync_runtime::abbreviate;
use tempfile::TempDir;

use super::{
    Access, Fetch, Snapshot,
    access::is_same_origin,
    error::Unverified,
    github::{self, AppToken},
    signers, ssh,
};
use crate::{
    Data, Limits, Range,
    artifact::prefix,
    process::{Exit, Program, write_private},
    tree::Tree,
    workspace::scratch,
};

const MAX_LISTING_BYTES: u64 = 32 << 20;
const SUBMODULE_DEPTH: usize = 5;
const INHERITED: [&str; 8] = [
    "PATH",
    "HTTPS_PROXY",
    "https_proxy",
    "HTTP_PROXY",
    "http_proxy",
    "NO_PROXY",
    "no_proxy",
    "GIT_EXEC_PATH",
];
/// Git attributes without which an archive would leave out or rewrite files that a checkout has.
const AS_COMMITTED: &str =
    "* -export-ignore -export-subst -text -eol -ident -filter -working-tree-encoding\n";

/// What a ref names at present.
#[derive(Debug, PartialEq)]
struct Tip {
    /// The ref's name as the Source's revision shows it.
    label: String,
    /// What to ask the server for.
    name: String,
    commit: String,
}

pub async fn fetch(fetch: &Fetch, source: &GitSource) -> anyhow::Result<Snapshot> {
    if source.is_ssh() || !github::is_an_app(&fetch.access) {
        return fetch_as(fetch, source, &fetch.access).await;
    }
    let fetch_with = async |token: AppToken| {
        let snapshot = fetch_as(fetch, source, &token.sign_in(&fetch.access)).await?;
        anyhow::Ok(Snapshot { app_token: Some(token), ..snapshot })
    };
    let earlier = fetch.previous.as_ref().and_then(|previous| previous.app_token.clone());
    if let Some(token) = earlier.filter(|token| token.is_fresh_for(&fetch.access)) {
        match fetch_with(token).await {
            // The token may have been revoked.
            Err(error) if !error.is::<Unverified>() => {}
            result => return result,
        }
    }
    fetch_with(AppToken::request(&fetch.access).await.context("cannot sign in as the GitHub App")?).await
}

async fn fetch_as(fetch: &Fetch, source: &GitSource, access: &Access) -> anyhow::Result<Snapshot> {
    let remote = Remote::new(&source.url, access, fetch.limits).await?;
    let wanted = source.r#ref.clone().unwrap_or_default();
    let tip = match fetch.pin.as_deref().and_then(|pin| pin.rsplit_once("sha1:")) {
        Some((label, commit)) => {
            Tip { label: label.trim_end_matches('@').into(), name: commit.into(), commit: commit.into() }
        }
        None if wanted.commit.is_empty() => choose(&wanted, &remote.list(&wanted).await?)?,
        None => {
            Tip { label: wanted.branch.clone(), name: wanted.commit.clone(), commit: wanted.commit.clone() }
        }
    };
    let revision =
        |commit: &str| format!("{}{}sha1:{commit}", tip.label, if tip.label.is_empty() { "" } else { "@" });
    if let Some(unchanged) = fetch.unchanged(&revision(&tip.commit)) {
        return Ok(unchanged);
    }
    // The ref may have moved since it was listed.
    let mut downloaded = 0;
    let commit = if wanted.commit.is_empty() || wanted.branch.is_empty() {
        remote.download(&tip.name, true, &mut downloaded).await?
    } else {
        let head = remote.download(&format!("refs/heads/{}", wanted.branch), false, &mut downloaded).await?;
        let is_on_it = remote
            .text(&["merge-base", "--is-ancestor", "--end-of-options", &tip.commit, &head])
            .await
            .is_ok();
        ensure!(is_on_it, "commit {} is not on branch {}", tip.commit, wanted.branch);
        tip.commit.clone()
    };
    let mut signatures = Vec::new();
    if let Some(keys) = &fetch.trusted_keys {
        let mode = fetch.spec.verify.as_ref().and_then(|verify| verify.mode).unwrap_or_default();
        let is_a_tag = wanted.commit.is_empty()
            && full_name(&wanted).is_none_or(|(name, _)| name.starts_with("refs/tags/"));
        let tag = is_a_tag.then(|| tip.label.trim_start_matches("refs/tags/"));
        signatures = remote.verify(keys, mode, &commit, tag).await?;
    }
    let mut tree = Tree::new(fetch.limits)?;
    let depth = source.submodules.then_some(SUBMODULE_DEPTH);
    remote.extract(&commit, "", depth, &mut tree, &mut downloaded).await?;
    let log = remote.text(&["log", "-1", "--format=%an%n%s", "--end-of-options", &commit]).await?;
    let mut lines = log.lines().map(|line| abbreviate(line, 200));
    let author = lines.next().unwrap_or_default();
    let subject = lines.next().unwrap_or_default();
    Ok(Snapshot { signatures, subject, author, ..fetch.finish(revision(&commit), tree)? })
}

/// Returns the full name of the ref, and the label that the revision shows. Returns `None` for a semver range.
fn full_name(wanted: &GitRef) -> Option<(String, &str)> {
    Some(match wanted {
        GitRef { name, .. } if !name.is_empty() => (name.clone(), name),
        GitRef { semver, .. } if !semver.is_empty() => return None,
        GitRef { tag, .. } if !tag.is_empty() => (format!("refs/tags/{tag}"), tag),
        GitRef { branch, .. } if !branch.is_empty() => (format!("refs/heads/{branch}"), branch),
        _ => ("HEAD".into(), "HEAD"),
    })
}

/// Finds the wanted ref in `listing`, which is the output of `ls-remote --symref`.
fn choose(wanted: &GitRef, listing: &str) -> anyhow::Result<Tip> {
    let lines = || listing.lines().filter_map(|line| line.split_once('\t'));
    // An annotated tag is followed by a line for the commit that it names.
    let commits = lines()
        .filter(|(commit, _)| !commit.starts_with("ref:"))
        .map(|(commit, name)| (name.trim_end_matches("^{}"), commit));
    let commits = BTreeMap::from_iter(commits);
    let (name, label) = match full_name(wanted) {
        Some(named) => named,
        None => {
            let tags = commits.keys().filter_map(|name| name.strip_prefix("refs/tags/"));
            let tag = wanted.semver.parse::<Range>()?.highest_tag(tags, |tag| tag.to_string());
            let tag =
                tag.with_context(|| format!("the repository has no tag in the range {:?}", wanted.semver))?;
            (format!("refs/tags/{tag}"), tag)
        }
    };
    let default = lines()
        .find(|(_, alias)| *alias == "HEAD" && name == "HEAD")
        .and_then(|(to, _)| to.strip_prefix("ref: refs/heads/"));
    let commit = commits.get(name.as_str()).with_context(|| format!("the repository has no {name}"))?;
    Ok(Tip { label: default.unwrap_or(label).into(), name, commit: commit.to_string() })
}

struct Remote {
    url: Url,
    /// The address that git is given. In the scp form `git@host:path`, the path may be relative to the user's home, and
    /// no URL says that in a way that every server understands.
    address: String,
    access: Access,
    limits: Limits,
    home: TempDir,
    environment: Vec<(String, String)>,
}

impl Remote {
    async fn new(given: &str, access: &Access, limits: Limits) -> anyhow::Result<Self> {
        let url = access.url(&as_url(given))?;
        let home = scratch()?;
        let address = if scp_parts(given).is_some() { given } else { url.as_str() }.to_owned();
        let host = url.host_str().unwrap_or_default();
        let port = url.port_or_known_default().unwrap_or(22);
        let pinned = access.reach.pin(host, port).await?;
        let file = |name: &str, pem: &[u8]| {
            write_private(&home.path().join(name), pem, 0o600)
                .map(|()| home.path().join(name).to_string_lossy().into_owned())
        };
        // Keep a download as one pack. That is smaller on disk than loose objects, and is what the download limit
        // measures.
        let mut settings: Vec<(&str, String)> =
            vec![("fetch.unpackLimit", "1".into()), ("maintenance.auto", "false".into())];
        let mut environment = Vec::from_iter(
            INHERITED.iter().filter_map(|name| Some((name.to_string(), env::var(name).ok()?))),
        );
        if url.scheme() == "ssh" {
            environment.extend(ssh::git_environment(access, home.path(), host, pinned)?);
        } else {
            let authorization = access.authorization()?;
            let identity = access.client_identity()?;
            let bracketed = |address: SocketAddr| {
                if address.is_ipv6() { format!("[{}]", address.ip()) } else { address.ip().to_string() }
            };
            if url.domain().is_some()
                && let Some(address) = pinned
            {
                settings.push(("http.curloptResolve", format!("{host}:{port}:{}", bracketed(address))));
            }
            // git would send the credentials or the client certificate along a redirect, and would not check the new
            // address.
            if authorization.is_some() || identity.is_some() || pinned.is_some() {
                settings.push(("http.followRedirects", "false".into()));
            }
            if let Some(value) = authorization {
                settings.push(("http.extraHeader", format!("Authorization: {value}")));
            }
            if let Some(pem) = access.authority() {
                settings.push(("http.sslCAInfo", file("ca.crt", pem)?));
            }
            if let Some(pem) = identity {
                let path = file("tls.pem", &pem)?;
                settings.push(("http.sslCert", path.clone()));
                settings.push(("http.sslKey", path));
            }
        }
        let fixed = [
            ("GIT_ALLOW_PROTOCOL", if url.scheme() == "http" { "http:https" } else { url.scheme() }),
            ("GIT_CONFIG_NOSYSTEM", "1"),
            ("GIT_TERMINAL_PROMPT", "0"),
            ("GIT_DIR", "repository"),
            ("GIT_CONFIG_COUNT", &settings.len().to_string()),
        ];
        environment.extend(fixed.map(|(name, value)| (name.into(), value.into())));
        for (index, (key, value)) in settings.into_iter().enumerate() {
            environment.extend([
                (format!("GIT_CONFIG_KEY_{index}"), key.into()),
                (format!("GIT_CONFIG_VALUE_{index}"), value),
            ]);
        }
        Ok(Self { url, address, access: access.clone(), limits, home, environment })
    }

    fn git(&self, arguments: &[&str]) -> anyhow::Result<Program> {
        let mut git = Program::new("git", self.home.path())?;
        git.command.envs(self.environment.clone()).env("HOME", self.home.path()).args(arguments);
        Ok(git)
    }

    async fn text(&self, arguments: &[&str]) -> anyhow::Result<String> {
        let output = self.git(arguments)?.output(MAX_LISTING_BYTES).await.map_err(|error| {
            let message = error.to_string();
            if message.contains("could not read Username") {
                anyhow::anyhow!("the server wants a login, or refuses the one in secretRef")
            } else if message.contains("Host key verification failed") {
                // ssh fills a screen before it says so, and names temporary files.
                anyhow::anyhow!(
                    "Host key verification failed: the server's key is not in known_hosts of secretRef"
                )
            } else {
                error
            }
        });
        Ok(String::from_utf8_lossy(&output?).into())
    }

    async fn list(&self, wanted: &GitRef) -> anyhow::Result<String> {
        let name = full_name(wanted).map_or("refs/tags/*".into(), |(name, _)| name);
        let only = [("refs/heads/", "--heads"), ("refs/tags/", "--tags")]
            .into_iter()
            .find(|(start, _)| name.starts_with(start));
        let patterns = [self.address.as_str(), &name, &format!("{name}^{{}}")];
        self.text(&[&["ls-remote", only.map_or("--symref", |(_, flag)| flag), "--"][..], &patterns].concat())
            .await
    }

    /// Downloads the ref or commit `name`, and returns its commit. `downloaded` is the running total of bytes over all
    /// repositories of the Source.
    async fn download(&self, name: &str, is_shallow: bool, downloaded: &mut u64) -> anyhow::Result<String> {
        ensure!(
            !name.contains([':', '*']) && !name.starts_with(['+', '^', '-']),
            "{name:?} is not the name of a ref"
        );
        self.text(&["init", "--quiet", "--bare", "--template="]).await?;
        let packs = self.home.path().join("repository/objects/pack");
        let info = self.home.path().join("repository/info");
        fs::create_dir_all(&info).and_then(|()| fs::write(info.join("attributes"), AS_COMMITTED))?;
        let depth = if is_shallow { "--depth=1" } else { "--no-prune" };
        let arguments = [
            "fetch",
            "--quiet",
            "--no-tags",
            "--no-recurse-submodules",
            depth,
            "--",
            self.address.as_str(),
            name,
        ];
        let mut fetching = std::pin::pin!(self.text(&arguments));
        while tokio::time::timeout(Duration::from_millis(50), &mut fetching).await.ok().transpose()?.is_none()
        {
            self.limits.check_download(*downloaded + size(&packs))?;
        }
        *downloaded += size(&packs);
        self.limits.check_download(*downloaded)?;
        Ok(self.text(&["rev-parse", "--verify", "FETCH_HEAD^{commit}"]).await?.trim().into())
    }

    /// Checks the signatures that `mode` asks for. `tag` is the tag by which the commit was found, if there is one.
    async fn verify(
        &self,
        keys: &Data,
        mode: VerificationMode,
        commit: &str,
        tag: Option<&str>,
    ) -> anyhow::Result<Vec<Signature>> {
        signers::lay_out(keys, self.home.path()).await.map_err(|error| Unverified(format!("{error:#}")))?;
        let mut signatures = Vec::new();
        if mode != VerificationMode::Head {
            let tag = tag.ok_or_else(|| {
                Unverified("verify.mode asks for a signed tag, but ref names no tag".into())
            })?;
            // A pinned revision was fetched by its commit, so the tag may not be here yet.
            let tagged = self.download(&format!("refs/tags/{tag}"), true, &mut 0).await?;
            ensure!(tagged == commit, "tag {tag} has moved away from commit {commit}");
            signatures.push(self.signature("verify-tag", "FETCH_HEAD", format!("tag {tag}")).await?);
            // Anyone who may push could give an old signed tag a newer name.
            let object = self.text(&["cat-file", "tag", "FETCH_HEAD"]).await?;
            let signed_name = object.lines().find_map(|line| line.strip_prefix("tag ")).unwrap_or_default();
            ensure!(
                signed_name == tag,
                Unverified(format!("tag {tag} was signed under the name {signed_name:.100}"))
            );
        }
        if mode != VerificationMode::Tag {
            signatures.push(self.signature("verify-commit", commit, format!("commit {commit}")).await?);
        }
        Ok(signatures)
    }

    async fn signature(&self, command: &str, object: &str, subject: String) -> anyhow::Result<Signature> {
        let setting = format!(
            "gpg.ssh.allowedSignersFile={}",
            self.home.path().join(signers::ALLOWED_SIGNERS).display()
        );
        let mut git = self.git(&["-c", &setting, command, "--raw", object])?;
        git.command.env("GNUPGHOME", self.home.path().join(signers::GNUPG_HOME));
        git.command.env("TMPDIR", self.home.path());
        let objection = match git.run(&mut Vec::new(), MAX_LISTING_BYTES).await {
            Ok(report) => match signers::signer(&String::from_utf8_lossy(&report)) {
                Some(signer) => return Ok(Signature { subject, signer: abbreviate(&signer, 300) }),
                None => signers::objection(""),
            },
            Err(error) if error.is::<Exit>() => signers::objection(&error.to_string()),
            Err(error) => return Err(error),
        };
        Err(Unverified(format!("{subject} {objection}")).into())
    }

    /// Unpacks the files of `commit` into `folder` of the tree. `depth` is how many more levels of submodules are
    /// allowed, or `None` if submodules are not fetched.
    fn extract<'a>(
        &'a self,
        commit: &'a str,
        folder: &'a str,
        depth: Option<usize>,
        tree: &'a mut Tree,
        downloaded: &'a mut u64,
    ) -> BoxFuture<'a, anyhow::Result<()>> {
        Box::pin(async move {
            let mut archive = tempfile::tempfile()?;
            self.git(&["archive", "--format=tar", commit])?
                .run(&mut archive, self.limits.tar_bytes())
                .await?;
            archive.rewind()?;
            tokio::task::block_in_place(|| tree.unpack(folder, archive, false))?;
            let entries = self.text(&["ls-tree", "-r", "-d", "-z", commit]).await?;
            let links = Vec::from_iter(
                entries
                    .split('\0')
                    .filter_map(|entry| entry.strip_prefix("160000 commit ")?.split_once('\t')),
            );
            let Some(depth) = depth else {
                return links.iter().try_for_each(|(_, path)| tree.add_unfetched_submodule(path));
            };
            for (path, url, commit) in self.submodules(commit, links).await? {
                let folder = prefix(folder) + &path;
                let add = async {
                    let depth = depth.checked_sub(1).context("submodules are nested too deeply")?;
                    let address = submodule_address(&self.address, &url)?;
                    let url = Url::parse(&as_url(&address)).context("its URL is malformed")?;
                    let access = if is_same_origin(&url, &self.url) {
                        self.access.clone()
                    } else {
                        self.access.anonymous()
                    };
                    let remote = Self::new(&address, &access, self.limits).await?;
                    let commit = remote.download(&commit, true, downloaded).await?;
                    remote.extract(&commit, &folder, Some(depth), tree, downloaded).await
                };
                add.await.with_context(|| format!("submodule {folder}"))?;
            }
            Ok(())
        })
    }

    /// Returns the path, URL and commit of each submodule. `links` has the commit and the path of each.
    async fn submodules(
        &self,
        commit: &str,
        links: Vec<(&str, &str)>,
    ) -> anyhow::Result<Vec<(String, String, String)>> {
        if links.is_empty() {
            return Ok(Vec::new());
        }
        let blob = format!("{commit}:.gitmodules");
        let settings = self.text(&["config", "--no-includes", "--blob", &blob, "--null", "--list"]).await?;
        let settings =
            BTreeMap::from_iter(settings.split('\0').filter_map(|setting| setting.split_once('\n')));
        let url_of = |(key, path): (&&str, &&'_ str)| {
            Some((path.to_string(), *settings.get(format!("{}.url", key.strip_suffix(".path")?).as_str())?))
        };
        let urls = BTreeMap::from_iter(settings.iter().filter_map(url_of));
        let complete = |(commit, path): (&str, &str)| {
            let url = urls.get(path).with_context(|| format!(".gitmodules has no URL for {path}"))?;
            Ok((path.into(), url.to_string(), commit.into()))
        };
        links.into_iter().map(complete).collect()
    }
}

/// Splits an address of the form `git@host:path` into `git@host` and the path.
fn scp_parts(address: &str) -> Option<(&str, &str)> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "@._-".contains(c);
    address.split_once(':').filter(|(login, path)| {
        !login.starts_with('-')
            && login.chars().all(is_plain)
            && !path.starts_with("//")
            && !path.starts_with(':')
    })
}

fn as_url(address: &str) -> String {
    scp_parts(address).map_or(address.into(), |(login, path)| format!("ssh://{login}/{path}"))
}

fn submodule_address(parent: &str, text: &str) -> anyhow::Result<String> {
    if !text.starts_with('.') {
        return Ok(text.into());
    }
    let folder = Url::parse(&format!("{}/", as_url(parent).trim_end_matches('/')))?;
    let url = folder.join(text).context("its URL is malformed")?;
    Ok(match scp_parts(parent) {
        Some((login, _)) => format!("{login}:{}", url.path().strip_prefix('/').unwrap_or_default()),
        None => url.into(),
    })
}

fn size(folder: &Path) -> u64 {
    let files = fs::read_dir(folder).into_iter().flatten().flatten();
    files.filter_map(|file| file.metadata().ok()).map(|metadata| metadata.len()).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_specific_form_of_ref_counts_and_a_tag_is_peeled() {
        let listing = "ref: refs/heads/trunk\tHEAD\nh\tHEAD\nb\trefs/heads/dev\nn\trefs/pull/7/head\n\
                       x\trefs/tags/v1.0.0\nt\trefs/tags/v1.0.0^{}\ns\trefs/tags/v1.1.0\n";
        let mut wanted = GitRef::default();
        let chosen =
            |wanted: &GitRef| choose(wanted, listing).map(|tip| format!("{}@{}", tip.label, tip.commit));
        assert_eq!(chosen(&wanted).unwrap(), "trunk@h");
        wanted.branch = "dev".into();
        assert_eq!(chosen(&wanted).unwrap(), "dev@b");
        wanted.tag = "v1.0.0".into();
        assert_eq!(chosen(&wanted).unwrap(), "v1.0.0@t");
        wanted.semver = "1.x".into();
        assert_eq!(chosen(&wanted).unwrap(), "v1.1.0@s");
        wanted.name = "refs/pull/7/head".into();
        assert_eq!(chosen(&wanted).unwrap(), "refs/pull/7/head@n");
        wanted.name = "--upload-pack=x".into();
        assert!(chosen(&wanted).is_err());
    }

    #[test]
    fn a_submodules_url_is_read_as_git_reads_it() {
        let of = |parent, text| submodule_address(parent, text).unwrap();
        assert_eq!(of("https://a.test/org/app.git", "../lib.git"), "https://a.test/org/lib.git");
        assert_eq!(of("git@a.test:org/app.git", "../lib.git"), "git@a.test:org/lib.git");
        assert_eq!(of("git@a.test:/srv/app.git", "../lib.git"), "git@a.test:/srv/lib.git");
        assert_eq!(as_url(&of("https://a.test/app", "git@b.test:org/lib")), "ssh://git@b.test/org/lib");
        assert!(["-oX@a.test:b", "ext::sh", "https://a.test"].iter().all(|text| scp_parts(text).is_none()));
    }
}
