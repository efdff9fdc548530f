//! Where the programs are, and how they are started.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::{
        LazyLock,
        atomic::{AtomicBool, Ordering},
    },
};

const PRODUCTS: [&str; 4] = ["spokesync", "spokesync-hub", "spokesync-agent", "subnet-expander"];

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

pub fn kubernetes_path(name: &str) -> PathBuf {
    let folder =
        env::var_os("KUBERNETES_BIN").map_or(repository().join(".lab/kubernetes/bin"), PathBuf::from);
    let path = folder.join(name);
    assert!(
        path.exists(),
        "{path:?} is missing; run `make test-programs`, or point KUBERNETES_BIN at its folder"
    );
    path
}

/// A `PATH` with the lab's programs first, and then the machine's, for git and ssh.
pub fn search_path() -> OsString {
    let own = kubernetes_path("kubectl").parent().unwrap().to_owned();
    env::join_paths([own].into_iter().chain(env::split_paths(&env::var_os("PATH").unwrap_or_default())))
        .unwrap()
}

/// One of spokesync's own programs. They are built first, as `cargo test` would leave them stale.
/// One that is in the folder `OTHER_PROGRAMS` is taken from there, to try programs of different releases together.
pub fn product(name: &str) -> Command {
    let other = env::var_os("OTHER_PROGRAMS").map(|folder| Path::new(&folder).join(name));
    if let Some(other) = other.filter(|other| other.exists()) {
        return isolated(&other);
    }
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let profile = if cfg!(debug_assertions) { "dev" } else { "release" };
        let mut build = Command::new(env!("CARGO"));
        build
            .args(["build", "--quiet", "--workspace", "--profile", profile])
            // In a release build, each further program would take minutes to link.
            .args(PRODUCTS.map(|name| format!("--bin={name}")))
            .current_dir(repository());
        // With a test among the targets, the libraries have the features that they were just built with. Otherwise most
        // of them would be built a second time.
        let folder = env::current_exe().unwrap().parent().unwrap().to_owned();
        let is_a_test = folder.ends_with("deps");
        if is_a_test {
            build.args(["--test", "e2e"]);
        }
        // Build scripts watch these, and would run again on seeing the test's own.
        for (key, _) in env::vars_os() {
            if key
                .to_str()
                .is_some_and(|key| key.starts_with("CARGO_PKG_") || key.starts_with("CARGO_MANIFEST_"))
            {
                build.env_remove(key);
            }
        }
        assert!(build.status().unwrap().success(), "the programs do not build");
        if is_a_test { folder.parent().unwrap().into() } else { folder }
    });
    isolated(&FOLDER.join(name))
}

static HAS_DEFAULT_MEMORY: AtomicBool = AtomicBool::new(false);

/// From now on, Kubernetes' programs manage their memory as they do for users.
pub fn use_default_memory() {
    HAS_DEFAULT_MEMORY.store(true, Ordering::Relaxed);
}

/// A command that finds no kubeconfig, proxy or setting of the user's.
pub fn isolated(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("KUBECONFIG", "/nonexistent").stdin(Stdio::null());
    // More memory saves the tests time. With a large fleet, the limit would keep an API server collecting garbage.
    if !HAS_DEFAULT_MEMORY.load(Ordering::Relaxed) {
        command.env("GOGC", "400").env("GOMEMLIMIT", "768MiB");
    }
    command
}

/// Its stdout, or its stderr if it fails.
pub fn run(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}
