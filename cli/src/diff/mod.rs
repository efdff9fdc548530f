mod changes;
mod rehearsal;

use std::{collections::BTreeMap, fmt, path::PathBuf, process::ExitCode};

use anyhow::{bail, ensure};
use serde::Serialize;
use spokesync_api::names::ClusterName;
use spokesync_hub::{Preview, managed_clusters, state::Hub};
use spokesync_proto::Picture;
use spokesync_runtime::{KubeArgs, RawObject, ResourceType};

use self::changes::{Change, Effect, Group};
use crate::{
    manifests,
    names::Namespaces,
    output::{BAD, GOOD, HEADING, NOTABLE, Output, count, plain, some_of},
};

const CHANGED: u8 = 1;
pub const FAILED: u8 = 2;

#[derive(clap::Args)]
#[command(
    after_help = "Nothing is written. It exits with 0 for no change, 1 for a change, and 2 for a failure.\n\
                        Here -n is the namespace of objects that name none.\n\nExample:\n  spokesync diff -f examples/shop.yaml"
)]
pub struct Diff {
    /// A file or folder of policies, objects, transforms, clusters, Sources, Packages or Deliveries, or - for stdin. May be repeated
    #[arg(long = "filename", short = 'f', env = "SPOKESYNC_FILENAME", required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Forecast {
    /// Those that policies would gain, by policy.
    errors: BTreeMap<String, Vec<String>>,
    groups: Vec<Group>,
}

fn pictures(hub: &mut Hub) -> BTreeMap<ClusterName, Picture> {
    Vec::from_iter(hub.cluster_names().cloned())
        .into_iter()
        .map(|name| (name.clone(), hub.outcome(&name)))
        .collect()
}

fn errors(hub: &Hub) -> BTreeMap<String, Vec<String>> {
    let policies =
        hub.binding_names().map(|name| (format!("{} {name}", hub.owner_kind(name)), hub.errors(name)));
    policies.chain(hub.delivery_errors().into_iter().map(|(key, errors)| (hub.title(key), errors))).collect()
}

impl Diff {
    pub async fn run(self, args: &KubeArgs, namespaces: &Namespaces) -> anyhow::Result<ExitCode> {
        let mut manifests = Vec::new();
        for path in &self.files {
            manifests.extend(manifests::read(path)?);
        }
        ensure!(!manifests.is_empty(), "the files hold no object");
        let kube = args.connect().await?;
        let mut preview = Preview::load(&kube, &namespaces.hub, None).await?;
        let (kinds, objects) = rehearsal::rehearse(&kube, manifests, namespaces.object.as_deref()).await?;
        let bears_on_deliveries = |(resource, RawObject { name, .. }): &(ResourceType, RawObject)| {
            let namespace = if resource.kind == "Namespace" { &name.name } else { &name.namespace };
            resource.group == "spokesync.io"
                || *resource == managed_clusters()
                || preview.hub.serves(namespace)
        };
        if objects.iter().any(bears_on_deliveries) {
            preview.render_deliveries(None).await?;
        }
        for (name, error) in preview
            .hub
            .delivery_errors()
            .iter()
            .filter_map(|(key, errors)| Some((preview.hub.title(key), errors.first()?)))
        {
            eprintln!(
                "{name} does not render here as it is, so what it would lose is not shown: {}",
                plain(error)
            );
        }
        let (before, known_errors) = (pictures(&mut preview.hub), errors(&preview.hub));
        preview.suppose(kinds, objects).await?;

        let mut errors = errors(&preview.hub);
        if let Some(error) =
            preview.properties_error.as_ref().filter(|_| errors.values().any(|errors| !errors.is_empty()))
        {
            bail!("cannot read the clusters' properties, which templates may need: {error}");
        }
        errors.retain(|owner, errors| {
            errors.retain(|error| known_errors.get(owner).is_none_or(|known| !known.contains(error)));
            !errors.is_empty()
        });
        let forecast = Forecast { errors, groups: changes::group(&before, &pictures(&mut preview.hub)) };
        self.output.print(&forecast)?;
        Ok(if forecast.is_empty() { ExitCode::SUCCESS } else { CHANGED.into() })
    }
}

impl Forecast {
    fn is_empty(&self) -> bool {
        self.errors.is_empty() && self.groups.is_empty()
    }
}

impl fmt::Display for Forecast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (owner, errors) in &self.errors {
            writeln!(f, "{BAD}{owner} would have errors:{BAD:#}")?;
            errors.iter().try_for_each(|error| writeln!(f, "  {}", plain(error)))?;
            writeln!(f)?;
        }
        for Group { clusters, changes } in &self.groups {
            writeln!(f, "{HEADING}{} would:{HEADING:#}", some_of(clusters))?;
            changes.iter().try_for_each(|change| write!(f, "{change}"))?;
            writeln!(f)?;
        }
        let clusters = |test: fn(&Change) -> bool| {
            self.groups
                .iter()
                .filter(|group| group.changes.iter().any(test))
                .map(|group| group.clusters.len())
                .sum()
        };
        match (clusters(|_| true), clusters(|change| change.effect == Effect::Lose)) {
            (0, _) => writeln!(f, "No cluster would change."),
            (changed, 0) => writeln!(f, "{} would change, and lose nothing.", count(changed, "cluster")),
            (changed, losing) => writeln!(
                f,
                "{} would change, and {BAD}{losing} would lose objects{BAD:#}.",
                count(changed, "cluster")
            ),
        }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (style, verb) = match self.effect {
            Effect::Lose => (BAD, "LOSE  "),
            Effect::Change => (NOTABLE, "change"),
            Effect::Gain => (GOOD, "gain  "),
        };
        let note = self.note.map(|note| format!(" ({note})")).unwrap_or_default();
        writeln!(f, "  {style}{verb}{style:#} {}{note}", plain(&self.object))?;
        for line in self.diff.lines() {
            let style = match line.chars().next() {
                Some('-') => BAD,
                Some('+') => GOOD,
                _ => anstyle::Style::new(),
            };
            writeln!(f, "    {style}{}{style:#}", plain(line))?;
        }
        Ok(())
    }
}
