use std::{collections::BTreeMap, fmt};

use anyhow::Context;
use serde::Serialize;
use spokesync_api::{Binding, BindingStatus, ClusterReport, Finding, Modulation, names::ClusterName};
use spokesync_hub::{
    Preview,
    state::explain::{Explanation, Owner, key_of},
};
use spokesync_proto::{GroupKind, ObjectKey};
use spokesync_runtime::{KubeArgs, Name, ResourceType};

use crate::{
    clusters::{self, Row},
    delivery::{self, NO_POLICY, supplier},
    names::{Namespaces, Reference, check_cluster},
    output::{BAD, GOOD, HEADING, Output, count, plain, some_of},
    status::warn_without_hub,
};

/// Without `-o`. A hub may have a thousand policies that have nothing to do with the object.
const SHOWN_MISSES: usize = 10;

#[derive(clap::Args)]
#[command(
    after_help = "Here -n is the object's namespace.\n\nExample:\n  spokesync explain deployment/web -n shop --cluster oslo"
)]
pub struct Explain {
    /// An object on the hub, a Delivery or an instance of a Facade, or something that those draw on
    #[arg(value_name = "KIND/NAME")]
    object: Reference,
    /// Say it for this cluster alone
    #[arg(long, env = "SPOKESYNC_CLUSTER", value_name = "NAME")]
    cluster: Option<ClusterName>,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Answer {
    object: String,
    cluster: Option<ClusterName>,
    #[serde(flatten)]
    explanation: Explanation,
    /// On each cluster that it goes to.
    states: BTreeMap<ClusterName, String>,
}

impl Explain {
    pub async fn run(self, args: &KubeArgs, namespaces: &Namespaces) -> anyhow::Result<()> {
        let kube = args.connect().await?;
        let (resource, object) = self.object.find(&kube, namespaces).await?;
        if supplier::is_one(&resource) {
            let mut preview = Preview::load(&kube, &namespaces.hub, Some(NO_POLICY)).await?;
            preview.read_deliveries(None).await?;
            warn_without_hub(&kube, &namespaces.hub).await;
            return self.output.print(&supplier::Answer::new(&resource, &object, &preview.hub)?);
        }
        let owner = delivery::key_of(&kube, &resource, &object.name).await?;
        let mut preview = Preview::load(&kube, &namespaces.hub, owner.as_ref().map(|_| NO_POLICY)).await?;
        if owner.is_some() {
            preview.read_deliveries(Some(&object.name)).await?;
        }
        let hub = preview.hub;
        self.cluster.iter().try_for_each(|cluster| check_cluster(&hub, cluster))?;
        let key = key_of(&resource, &object);
        let explanation = hub.explain(&resource, &object, self.cluster.as_ref());

        let rows: BTreeMap<_, _> =
            clusters::list(&kube, "").await?.into_iter().map(|(name, c)| (name, Row::new(c))).collect();
        warn_without_hub(&kube, &namespaces.hub).await;
        if let Some(key) = owner {
            return self.output.print(&delivery::explain::Answer::new(
                (&key, &resource.kind, object.decode()?),
                &hub,
                self.cluster,
                &rows,
            ));
        }
        let mut states = BTreeMap::<_, State>::new();
        for owner in explanation.owners.iter().filter(|owner| sends(owner)) {
            let binding = kube.get(&ResourceType::of::<Binding>(), &Name::global(&owner.name)).await;
            let binding = binding.with_context(|| format!("cannot read Binding {}", owner.name))?;
            let status = binding.and_then(|binding| binding.decode::<Binding>().ok()?.status);
            let status = status
                .filter(|status| Some(&status.content_digest) == hub.content_digest(&owner.name).as_ref());
            for cluster in &owner.clusters {
                let row = rows.get(cluster.as_str());
                let state = match owner.frozen {
                    true => State::Frozen,
                    false => State::of(
                        &key.to_string(),
                        cluster,
                        row.is_some_and(|row| row.connected),
                        status.as_ref(),
                    )
                    .refined_by(row.and_then(|row| finding(&row.report, &owner.name, &key))),
                };
                let worst = states.remove(cluster).into_iter().fold(state, Ord::min);
                states.insert(cluster.clone(), worst);
            }
        }
        let states = states.into_iter().map(|(cluster, state)| (cluster, state.to_string())).collect();
        self.output.print(&Answer { object: key.to_string(), cluster: self.cluster, explanation, states })
    }
}

fn sends(owner: &Owner) -> bool {
    owner.treatment.is_some() && !owner.clusters.is_empty()
}

/// What a cluster's own report says is wrong with the object.
fn finding<'a>(report: &'a ClusterReport, binding: &str, key: &ObjectKey) -> Option<&'a Finding> {
    let unit = report.units.iter().find(|unit| unit.owner.name == binding && unit.component.is_empty())?;
    unit.problems.iter().find(|Finding { subject, .. }| {
        let group = subject.api_version.rsplit_once('/').map_or("", |(group, _)| group);
        GroupKind::new(group, &subject.kind).object(&subject.namespace, &subject.name) == *key
    })
}

/// The worst first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum State {
    Failed(String),
    Frozen,
    Unreported,
    Disconnected,
    Unconfirmed,
    Unnamed,
    Ailing(String),
    Applied,
}

impl State {
    /// A Binding's status counts all its clusters, and names only the first few that are behind.
    fn of(object: &str, cluster: &ClusterName, is_connected: bool, status: Option<&BindingStatus>) -> Self {
        let Some((status, summary)) = status.and_then(|status| Some((status, status.summary.as_ref()?)))
        else {
            return Self::Unreported;
        };
        let own = status
            .problems
            .iter()
            .find(|problem| problem.cluster == cluster.as_str() && problem.object == object);
        let cut_off = status
            .problems
            .iter()
            .filter(|problem| problem.object.is_empty())
            .map(|problem| &problem.cluster);
        let behind = Vec::from_iter(status.waiting_for.iter().chain(cut_off));
        let is_behind = behind.iter().any(|name| *name == cluster.as_str());
        match own {
            Some(problem) => Self::Failed(format!("{}: {}", problem.reason, problem.message)),
            None if !is_behind && summary.up_to_date + behind.len() as i64 >= summary.clusters => {
                Self::Applied
            }
            None if !is_connected => Self::Disconnected,
            None if is_behind => Self::Unconfirmed,
            None => Self::Unnamed,
        }
    }

    /// A report can lag, so it only adds detail to what the Binding says.
    fn refined_by(self, finding: Option<&Finding>) -> Self {
        match (self, finding.map(|finding| (finding.reason.as_str(), &finding.message))) {
            (Self::Applied, Some(("NotCurrent", message))) => {
                Self::Ailing(format!("applied, but not current: {message}"))
            }
            (Self::Unconfirmed | Self::Unnamed, Some((reason, message))) if reason != "NotCurrent" => {
                Self::Failed(format!("{reason}: {message}"))
            }
            (state, _) => state,
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Failed(problem) | Self::Ailing(problem) => problem,
            Self::Frozen => "as it was before its policy froze",
            Self::Unreported => "not known, as the hub has yet to report on the current content",
            Self::Disconnected => "not known, as the cluster is not connected",
            Self::Unconfirmed => {
                "not confirmed, as some object of its policy is still being applied there, or fails"
            }
            Self::Unnamed => "not known, as more clusters are behind than its policy names",
            Self::Applied => "applied",
        })
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { object, cluster, explanation, states } = self;
        let verdict = match (explanation.never_delivered, cluster, states.len()) {
            (Some(reason), ..) => {
                return writeln!(f, "{HEADING}{object} is never delivered:{HEADING:#} {reason}.");
            }
            (_, Some(cluster), 0) => format!("does not go to {cluster}"),
            (_, Some(cluster), _) => format!("goes to {cluster}"),
            (_, None, 0) => "goes to no cluster".into(),
            (_, None, clusters) => format!("goes to {}", count(clusters, "cluster")),
        };
        writeln!(f, "{HEADING}{object} {verdict}.{HEADING:#}")?;
        let mut by_state = BTreeMap::<_, Vec<_>>::new();
        states.iter().for_each(|(cluster, state)| by_state.entry(state).or_default().push(cluster));
        by_state
            .iter()
            .try_for_each(|(state, clusters)| writeln!(f, "  on {}: {}", some_of(clusters), plain(state)))?;

        let (selecting, others): (Vec<_>, Vec<_>) =
            explanation.owners.iter().partition(|owner| owner.treatment.is_some());
        selecting.iter().chain(others.iter().take(SHOWN_MISSES)).try_for_each(|owner| describe(f, owner))?;
        match (explanation.owners.len(), others.len().saturating_sub(SHOWN_MISSES)) {
            (0, _) => writeln!(f, "\nThere is no BindingPolicy.")?,
            (_, 0) => {}
            (_, more) => writeln!(f, "\n{more} more do not select it; -o yaml has all.")?,
        }
        for transform in &explanation.transforms {
            writeln!(
                f,
                "\nCustomTransform {} removes {}",
                transform.name,
                plain(&transform.remove.join(", "))
            )?;
        }
        if explanation.expands_templates {
            writeln!(
                f,
                "\nIts templates are expanded for each cluster; `spokesync render` shows the result."
            )?;
        }
        Ok(())
    }
}

fn describe(f: &mut fmt::Formatter<'_>, owner: &Owner) -> fmt::Result {
    let verdict = match (&owner.treatment, &owner.cluster_miss) {
        (None, _) => "does not select it".into(),
        (Some(_), Some(_)) => "selects it, but not this cluster".into(),
        (Some(_), None) if owner.clusters.is_empty() => "selects it, but no cluster".into(),
        (Some(treatment), None) => {
            format!("{GOOD}sends it{GOOD:#} to {}{}", some_of(&owner.clusters), options(treatment))
        }
    };
    writeln!(f, "\n{} {} {verdict}", owner.kind, owner.name)?;
    for clause in owner.clauses.iter().filter(|clause| owner.treatment.is_none() || clause.miss.is_none()) {
        writeln!(f, "  {}: {}", clause.field, plain(clause.miss.as_deref().unwrap_or("matches")))?;
    }
    owner
        .cluster_miss
        .iter()
        .filter(|_| owner.treatment.is_some())
        .try_for_each(|miss| writeln!(f, "  {miss}"))?;
    let word = if owner.frozen { "frozen" } else { "error" };
    owner.errors.iter().take(3).try_for_each(|error| writeln!(f, "  {BAD}{word}:{BAD:#} {}", plain(error)))
}

fn options(treatment: &Modulation) -> String {
    let options = [
        (treatment.create_only, "createOnly"),
        (treatment.want_singleton_reported_state, "wantSingletonReportedState"),
        (treatment.want_multi_wec_reported_state, "wantMultiWECReportedState"),
        (!treatment.status_collectors.is_empty(), "statusCollectors"),
    ];
    let set = Vec::from_iter(options.into_iter().filter_map(|(is_set, name)| is_set.then_some(name)));
    if set.is_empty() { String::new() } else { format!(", with {}", set.join(" and ")) }
}
