//! A preview is a core that is fed one reading of the API server, and whose actions are carried out only if they are
//! reads. The command line runs one, so that its answers come from the hub's own code. With `--live` the hub runs it,
//! and it then hears from the real clusters.

mod branch;
mod change;
mod compare;
pub mod dry_run;
mod forecast;
mod hub_objects;
mod live;
mod mask;
mod previewer;
mod render;
mod retention;
mod revisions;

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
};

use anyhow::{Context, bail};
use bytes::Bytes;
use spokesync_api::names::ClusterName;
use spokesync_expression::lookup::read_once;
use spokesync_hub_core::{
    Hub, Input,
    effects::{Action, BodyCache, BodyRequest, FetchDone, FetchJob, WatchChange},
    model::{AgentInfo, ControlKind, Kinds, Now, OptionalWatch, Report, Settings, WatchId},
    view::{Testimony, View},
};
use spokesync_proto::{
    GroupKind, PROTOCOL_VERSION,
    wire::{Api, Facts, Lookup},
};
use spokesync_render::render::{Access, Renderer, Sandbox};
use spokesync_runtime::{
    ApiError, Kube, Name, RawObject, ResourceType, Revision,
    discovery::{Served, discover},
    watch::{Query, WatchEvent, list_each},
};

use self::live::Live;
pub(crate) use self::previewer::{Comparison, Previewer};
pub use self::{
    branch::Branch,
    change::Change,
    forecast::{Effect, Forecast, Gravity, Group, ObjectChange},
    previewer::LiveRequest,
    render::Rendering,
};
use crate::shell::{calls, fetch_render, kinds::read_kinds, lookups, now, revisions::load as load_revision};

/// A name that no policy can have. A preview that is limited to this policy reads no workload.
pub const NO_POLICY: &str = "-";

const OF_DELIVERIES: [ControlKind; 4] =
    [ControlKind::Sources, ControlKind::Packages, ControlKind::Deliveries, ControlKind::Facades];

/// The Kubernetes version that is assumed for a cluster that has never reported its version.
const ASSUMED_VERSION: &str = "v1.34.0";

pub struct Preview {
    hub: Hub,
    /// Why properties cannot be read. Templates that need them then fail here, though not on the hub.
    properties_error: Option<ApiError>,
    kube: Kube,
    /// The hub's own namespace.
    namespace: String,
    kinds: Kinds,
    watches: BTreeMap<ResourceType, (GroupKind, WatchId)>,
    feeds: BTreeMap<OptionalWatch, Query>,
    /// The only Delivery or instance to read, or `None` to read them all.
    only: Option<Name>,
    /// The objects that are treated as written. They take the place of what the API server has.
    supposed: Vec<(ResourceType, RawObject)>,
    /// The objects that are treated as deleted, along with whatever Kubernetes would delete with them.
    deleted: HashSet<(String, Name)>,
    lookups: Vec<(Bytes, Lookup)>,
    /// The fetches that were not made as nothing needed them. A change can bring the need.
    skipped_fetches: Vec<FetchJob>,
    reads_deliveries: bool,
    renderer: Renderer,
    /// The kinds that a cluster is assumed to serve if it cannot be asked. It is `None` if nothing is to be rendered.
    apis: Option<Arc<[Api]>>,
    /// The real clusters, if the hub runs this preview.
    live: Option<Live>,
}

impl Preview {
    /// Reads the hub's API server into a new core. `namespace` is the hub's own namespace. If `only` names a policy or
    /// a Binding, no other policy or Binding is read.
    pub async fn load(kube: &Kube, namespace: &str, only: Option<&str>) -> anyhow::Result<Self> {
        let cluster_uid = kube.cluster_uid().await.map_err(|error| {
            let step = if error.code() == Some(403) {
                "this needs the right to read the whole hub, so ask its operator; a tenant can use explain, wait, \
                 reconcile and rollout on its own Deliveries and instances"
            } else {
                "cannot reach the hub's API server"
            };
            anyhow::Error::new(error).context(step)
        })?;
        let settings = Settings {
            namespace: namespace.into(),
            cluster_uid,
            sandbox: Some(Sandbox::of_this_program()?.into()),
            ..Settings::default()
        };
        Self::start(kube, settings, only, None).await
    }

    async fn start(
        kube: &Kube,
        settings: Settings,
        only: Option<&str>,
        live: Option<Live>,
    ) -> anyhow::Result<Self> {
        let kinds = read_kinds(kube).await.context("cannot learn which kinds there are")?;
        let mut preview = Self {
            namespace: settings.namespace.clone(),
            renderer: Renderer::previewing(settings.limits),
            hub: Hub::new(Settings { assumes_writes: true, ..settings }, now()),
            properties_error: None,
            kube: kube.clone(),
            kinds,
            feeds: BTreeMap::new(),
            only: None,
            watches: BTreeMap::new(),
            supposed: Vec::new(),
            deleted: HashSet::new(),
            lookups: Vec::new(),
            skipped_fetches: Vec::new(),
            reads_deliveries: false,
            apis: None,
            live,
        };
        preview.hub.handle(Input::Kinds(preview.kinds.clone()), now());
        for &control in ControlKind::ALL {
            preview.read_control(control, only).await?;
        }
        preview.settle().await?;
        Ok(preview)
    }

    pub fn view(&self) -> View<'_> {
        self.hub.view()
    }

    /// The namespace of the tenant for whom the preview is made. It then reads no other owners than that tenant's.
    fn tenant(&self) -> Option<&str> {
        self.live.as_ref()?.tenant.as_deref()
    }

    /// Fetches and renders what the hub would, for all Deliveries and instances or for the one named by `only`. A cluster
    /// that cannot be asked is assumed to serve the same kinds as the hub's API server, but keeps its own Kubernetes
    /// version.
    pub async fn render_deliveries(&mut self, only: Option<&Name>) -> anyhow::Result<()> {
        self.apis = Some(fetch_render::served_apis(&self.kube).await?.into());
        self.read_deliveries(only).await
    }

    /// Reads all Deliveries and instances, or the one named by `only`, without fetching or rendering anything.
    pub async fn read_deliveries(&mut self, only: Option<&Name>) -> anyhow::Result<()> {
        self.only = only.cloned();
        self.reads_deliveries = true;
        for control in OF_DELIVERIES {
            self.read_control(control, None).await?;
        }
        self.settle().await
    }

    fn narrowed(&self, query: Query) -> Query {
        match (&self.only, self.tenant()) {
            (Some(name), _) => Query::one(query.resource, name),
            (None, Some(tenant)) => Query { namespace: tenant.into(), ..query },
            (None, None) => query,
        }
    }

    /// Updates the preview as if these objects had been written, and the API server also served these kinds.
    async fn suppose(
        &mut self,
        kinds: Vec<Served>,
        objects: Vec<(ResourceType, RawObject)>,
    ) -> anyhow::Result<()> {
        self.kinds.served.extend(kinds);
        self.hub.handle(Input::Kinds(self.kinds.clone()), now());
        for (resource, object) in &objects {
            let present = || WatchEvent::Present(object.clone());
            for control in
                ControlKind::ALL.iter().copied().filter(|control| covers(&control.query(), resource, object))
            {
                self.hub.handle(Input::Control(control, present()), now());
            }
            for (feed, _) in self.feeds.iter().filter(|(_, query)| covers(query, resource, object)) {
                self.hub.handle(Input::Followed(feed.clone(), present()), now());
            }
            if let Some((kind, id)) = self.watches.get(resource) {
                self.hub.handle(Input::Workload(kind.clone(), *id, present()), now());
            }
        }
        let written = BTreeSet::from_iter(objects.iter().map(|(resource, object)| (resource, &object.name)));
        self.supposed.retain(|(resource, object)| !written.contains(&(resource, &object.name)));
        self.supposed.extend(objects);
        self.look_up_again().await
    }

    /// Updates the preview as if these objects had been deleted.
    async fn suppose_deleted(&mut self, objects: Vec<(ResourceType, RawObject)>) -> anyhow::Result<()> {
        self.deleted
            .extend(objects.into_iter().map(|(resource, object)| (resource.to_string(), object.name)));
        for &control in ControlKind::ALL {
            self.read_control(control, None).await?;
        }
        for (feed, query) in self.feeds.clone() {
            self.read(&query, |event| Input::Followed(feed.clone(), event)).await?;
        }
        for (resource, (kind, id)) in self.watches.clone() {
            self.read(&Query::all(resource), |event| Input::Workload(kind.clone(), id, event)).await?;
        }
        self.look_up_again().await
    }

    async fn look_up_again(&mut self) -> anyhow::Result<()> {
        for (id, lookup) in std::mem::take(&mut self.lookups) {
            self.look_up(id, lookup, now()).await;
        }
        self.settle().await
    }

    async fn read_control(&mut self, control: ControlKind, only: Option<&str>) -> anyhow::Result<()> {
        let only = if self.tenant().is_some() { Some(NO_POLICY) } else { only };
        let query = match (only, control) {
            (Some(name), ControlKind::Policies | ControlKind::Bindings) => {
                Query::one(control.resource(), &Name::global(name))
            }
            (_, ControlKind::Deliveries) => self.narrowed(control.query()),
            _ => control.query(),
        };
        let wrap = |event| Input::Control(control, event);
        let listed = match control {
            // These kinds affect no delivered content.
            ControlKind::Collectors
            | ControlKind::Combined
            | ControlKind::FleetReport
            | ControlKind::Notifiers
            | ControlKind::Approvals
            | ControlKind::SignIns
            | ControlKind::Inspections
            | ControlKind::LogInspections
            | ControlKind::ChangeInspections => Ok(HashSet::new()),
            _ if OF_DELIVERIES.contains(&control) && !self.reads_deliveries => Ok(HashSet::new()),
            _ => self.list(&query, wrap).await,
        };
        let end = match (listed, control) {
            (Err(error), ControlKind::Policies) if error.is_not_found() => {
                bail!("this API server has no BindingPolicies, so it is no hub; check --kubeconfig")
            }
            (Err(error), ControlKind::PropertyConfigMaps | ControlKind::PropertySecrets) => {
                WatchEvent::Failed(self.properties_error.insert(error).clone())
            }
            (listed, _) => self.end_of_list(listed, &query).await?,
        };
        self.finish_list(&query, end, wrap);
        Ok(())
    }

    /// Feeds the core a complete list for the query.
    async fn read(&mut self, query: &Query, wrap: impl Fn(WatchEvent) -> Input) -> anyhow::Result<()> {
        let listed = self.list(query, &wrap).await;
        let end = self.end_of_list(listed, query).await?;
        self.finish_list(query, end, wrap);
        Ok(())
    }

    /// Feeds the core the objects in `supposed` that belong in a list, and then the end of the list.
    fn finish_list(&mut self, query: &Query, mut end: WatchEvent, wrap: impl Fn(WatchEvent) -> Input) {
        for (resource, object) in &self.supposed {
            if !covers(query, resource, object) || is_deleted(&self.deleted, resource, object) {
                continue;
            }
            if let WatchEvent::Listed { names, .. } = &mut end {
                names.insert(object.name.clone());
            }
            self.hub.handle(wrap(WatchEvent::Present(object.clone())), now());
        }
        self.hub.handle(wrap(end), now());
    }

    async fn list(&mut self, query: &Query, wrap: impl Fn(WatchEvent) -> Input) -> Result<Names, ApiError> {
        let mut names = Names::new();
        let supposed = self.supposed.iter().filter(|(resource, _)| *resource == query.resource);
        let supposed = HashSet::<_>::from_iter(supposed.map(|(_, object)| &object.name));
        let take = |object: RawObject| {
            if supposed.contains(&object.name) || is_deleted(&self.deleted, &query.resource, &object) {
                return;
            }
            names.insert(object.name.clone());
            self.hub.handle(wrap(WatchEvent::Present(object)), now());
        };
        list_each(&self.kube, query, take).await.map(|()| names)
    }

    /// Turns the result of a list into the event that ends the list. A kind that is not installed has no objects, but
    /// only discovery can confirm that, as a proxy can answer 404 too. Any other failure is an error, as it would make
    /// the preview a guess.
    async fn end_of_list(
        &self,
        listed: Result<Names, ApiError>,
        query: &Query,
    ) -> anyhow::Result<WatchEvent> {
        let names = match listed {
            Err(error) if error.is_not_found() && !self.is_registered(&query.resource).await? => Names::new(),
            listed => listed.with_context(|| format!("cannot list {}", query.resource))?,
        };
        Ok(WatchEvent::Listed { names, revision: Revision::default() })
    }

    async fn is_registered(&self, resource: &ResourceType) -> anyhow::Result<bool> {
        let discovery = discover(&self.kube).await.context("cannot learn which kinds there are")?;
        Ok(discovery.silent_groups.contains(&resource.group)
            || discovery.versions.iter().any(|served| served.resource == *resource))
    }

    async fn look_up(&mut self, id: Bytes, lookup: Lookup, now: Now) {
        let stand_in = |query: &Query| {
            let mut supposed = self.supposed.iter().filter(|(_, object)| object.name.name == lookup.name);
            supposed
                .find(|(resource, object)| covers(query, resource, object))
                .map(|(_, object)| object.clone())
        };
        let finding = read_once(&self.kube, &lookup, lookups::confine, stand_in).await;
        self.hub.handle(Input::LookedUp(id.clone(), finding, String::new()), now);
        self.lookups.push((id, lookup));
    }

    /// Simulates, for each cluster that has not reported yet, an agent that connects. It reports what the real agent has,
    /// or else that it serves `apis`. A live preview leaves out the clusters that it is not about, but for the hub's own,
    /// on whose objects the others may depend.
    async fn suppose_connected(&mut self, apis: &Arc<[Api]>) {
        let view = self.view();
        let hubs = BTreeSet::from_iter(view.hub_clusters().filter(|_| self.tenant().is_none()));
        let matters = |name| self.live.as_ref().is_none_or(|live| live.reaches(name)) || hubs.contains(name);
        let unheard = Vec::from_iter(view.unheard_clusters().filter(|(name, _)| matters(name)).map(
            |(name, stored)| {
                let facts = Facts {
                    server_version: stored.map_or(ASSUMED_VERSION.into(), |info| info.server_version.clone()),
                    server_platform: stored.map(|info| info.platform.clone()).unwrap_or_default(),
                    ..Facts::default()
                };
                let agent = AgentInfo { protocol_version: PROTOCOL_VERSION, ..AgentInfo::default() };
                (name.clone(), Testimony { agent, facts, apis: apis.clone() })
            },
        ));
        for (cluster, assumed) in unheard {
            let real = if let Some(live) = &self.live { live.testimony(&cluster).await } else { None };
            let Testimony { agent, facts, apis } = real.unwrap_or(assumed);
            let facts = Some(Facts { apis: apis.to_vec(), ..facts }.into());
            self.hub.handle(Input::Connected(cluster.clone(), agent), now());
            self.hub.handle(Input::Reported(cluster, Report { facts, ..Report::default() }), now());
        }
    }

    /// How a chart's render for this cluster can learn of it.
    async fn access_to(&self, cluster: Option<&ClusterName>) -> Access {
        let Some((live, cluster)) = self.live.as_ref().zip(cluster) else { return Access::None };
        live.reader(cluster).await.map_or(Access::None, Access::Through)
    }

    async fn settle(&mut self) -> anyhow::Result<()> {
        if let Some(apis) = self.apis.clone() {
            self.suppose_connected(&apis).await;
        }
        // Time stands still meanwhile, so that nothing is polled or retried.
        let start = now();
        let mut has_news = true;
        while std::mem::take(&mut has_news) {
            let mut actions = Vec::from_iter(self.hub.poll(start));
            let view = self.hub.view();
            let needed = self.skipped_fetches.extract_if(.., |job| view.needs(&job.id));
            actions.splice(..0, needed.map(|job| Action::Fetch(job.into())));
            for action in actions {
                has_news |= self.perform(action, start).await?;
            }
            while let Some(job) = self.hub.next_job() {
                if !job.only_collects() {
                    self.hub.handle(Input::Done(calls::run(job).await), now());
                    has_news = true;
                }
            }
        }
        Ok(())
    }

    /// Carries out an action if it only reads and affects delivered content. Returns whether it was carried out.
    async fn perform(&mut self, action: Action, start: Now) -> anyhow::Result<bool> {
        let renders = self.apis.is_some();
        match action {
            Action::Watch(WatchChange::Start { kind, id, resource })
            | Action::ReadBodies(BodyRequest { cache: BodyCache::Workload(kind, id), resource, .. }) => {
                self.read(&Query::all(resource.clone()), |event| Input::Workload(kind.clone(), id, event))
                    .await?;
                self.watches.insert(resource, (kind, id));
            }
            Action::ReadBodies(BodyRequest { cache: BodyCache::Configs(kind, namespace), .. }) if renders => {
                let query = OptionalWatch::configs(kind, &namespace);
                self.follow(OptionalWatch::Configs(kind, namespace), query).await?;
            }
            Action::Follow(OptionalWatch::ClusterApi, _) => return Ok(false),
            Action::Follow(OptionalWatch::Configs(..), _) | Action::Fetch(_) if !renders => return Ok(false),
            Action::Follow(watch @ OptionalWatch::Instances(_), Some(query)) => {
                self.follow(watch, self.narrowed(query)).await?
            }
            Action::Follow(watch, Some(query)) => self.follow(watch, query).await?,
            Action::LookUp(id, Some(lookup)) => self.look_up(id, lookup, start).await,
            Action::Fetch(job) => {
                let done = if self.view().needs(&job.id) {
                    fetch_render::fetch_without_writing(&self.kube, *job).await
                } else {
                    let id = job.id.clone();
                    self.skipped_fetches.push(*job);
                    FetchDone { id, result: Err("nothing uses it".into()), public_key: None }
                };
                self.hub.handle(Input::Fetched(done), start);
            }
            Action::LoadRevision(id) => {
                let result = load_revision(&self.kube, &self.namespace, &id).await;
                self.hub.handle(Input::RevisionLoaded(id, result), start);
            }
            Action::Render(mut job) => {
                job.request.access = self.access_to(job.cluster.as_ref()).await;
                self.hub
                    .handle(Input::Rendered(fetch_render::render(&self.renderer, *job).await.into()), start);
            }
            Action::Publish(cluster, desired, _) => {
                let Some(live) = &mut self.live else { return Ok(false) };
                let answers = live.look_up(&cluster, &desired).await;
                if answers.is_empty() {
                    return Ok(false);
                }
                self.hub.handle(Input::Reported(cluster, Report { answers, ..Report::default() }), start);
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    async fn follow(&mut self, watch: OptionalWatch, query: Query) -> anyhow::Result<()> {
        self.read(&query, |event| Input::Followed(watch.clone(), event)).await?;
        self.feeds.insert(watch, query);
        Ok(())
    }
}

type Names = HashSet<Name>;

fn is_deleted(deleted: &HashSet<(String, Name)>, resource: &ResourceType, object: &RawObject) -> bool {
    let has = |resource: &str, name: Name| deleted.contains(&(resource.into(), name));
    let resource_name = resource.to_string();
    let belongs_to_policy = resource_name == "bindings.control.kubestellar.io" && object.controlled;
    !deleted.is_empty()
        && (has(&resource_name, object.name.clone())
            || has("namespaces", Name::global(&object.name.namespace))
            || has("customresourcedefinitions.apiextensions.k8s.io", Name::global(&resource_name))
            || belongs_to_policy && has("bindingpolicies.control.kubestellar.io", object.name.clone()))
}

fn covers(query: &Query, resource: &ResourceType, object: &RawObject) -> bool {
    let mut names = query.fields.split(',').filter_map(|field| field.strip_prefix("metadata.name="));
    query.resource == *resource
        && ["", &object.name.namespace].contains(&query.namespace.as_str())
        && names.all(|name| name == object.name.name)
}
