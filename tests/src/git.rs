use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use crate::{isolated, run, search_path};

pub(crate) fn git(folder: &Path) -> Command {
    let mut git = isolated(Path::new("git"));
    git.current_dir(folder).env("PATH", search_path()).env("GIT_CONFIG_NOSYSTEM", "1");
    // So that the same files give the same commit.
    git.envs(["GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"].map(|name| (name, "2026-01-01T00:00:00Z")));
    git.args(["-c", "user.name=lab", "-c", "user.email=lab@example.com"]);
    git
}

/// A git repository with a work tree, on the branch `trunk`.
pub struct Repository {
    pub folder: PathBuf,
}

impl Repository {
    pub fn create(folder: PathBuf) -> Self {
        fs::create_dir_all(&folder).unwrap();
        let repository = Self { folder };
        repository.git("init --initial-branch trunk");
        repository
    }

    /// `line` is split at spaces.
    #[track_caller]
    pub fn git(&self, line: &str) -> String {
        run(git(&self.folder).args(line.split(' '))).unwrap().trim().into()
    }

    /// A file with no content is removed.
    pub fn write(&self, files: &[(&str, &str)]) {
        for (path, content) in files.iter().map(|(path, content)| (self.folder.join(path), content)) {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            if content.is_empty() { fs::remove_file(path) } else { fs::write(path, content) }.unwrap();
        }
    }

    /// Returns the commit.
    pub fn commit(&self, files: &[(&str, &str)]) -> String {
        self.write(files);
        self.git("add --all");
        self.git("commit --allow-empty --message change");
        self.git("rev-parse HEAD")
    }
}
