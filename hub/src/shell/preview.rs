//! A core that is shown the API server once, and of whose actions only the reads are carried out. With
//! it the command line answers by the hub's own code.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, bail};
use spokesync_proto::{GroupKind, wire::Api};
use spokesync_render::render::Renderer;
use spokesync_runtime::{
    ApiError, Kube, RawObject, ResourceType, Revision,
    discovery::{Served, discover},
    watch::{Query, WatchEvent, list_each},
};

use super::{calls, engine::now, kinds::read_kinds, workshop};
use crate::{
    deliver::FetchDone,
    jobs::Job,
    resolve::{Kinds, WatchChange, WatchId},
    state::{Action, Control, Fetch, Hub, Input, Settings},
};

const OF_DELIVERIES: [Control; 5] =
    [Control::ConfigMaps, Control::Secrets, Control::Sources, Control::Packages, Control::Deliveries];

pub struct Preview {
    pub hub: Hub,
    /// Why properties cannot be read. Templates that need them then fail here, though not on the hub.
    pub properties_error: Option<ApiError>,
    kube: Kube,
    namespace: String,
    kinds: Kinds,
    watches: BTreeMap<ResourceType, (GroupKind, WatchId)>,
    /// They stand in for what the API server has.
    supposed: Vec<(ResourceType, RawObject)>,
    reads_deliveries: bool,
    renderer: Renderer,
    /// What stands in for the kinds that each cluster serves.
    apis: Vec<Api>,
}

impl Preview {
    /// `namespace` is the hub's own. With `only`, no other policy or Binding is looked at.
    pub async fn load(kube: &Kube, namespace: &str, only: Option<&str>) -> anyhow::Result<Self> {
        let settings = Settings {
            namespace: namespace.into(),
            cluster_uid: kube.cluster_uid().await.context("cannot read the Namespace kube-system")?,
            is_preview: true,
            ..Settings::default()
        };
        let kinds = read_kinds(kube).await.context("cannot learn which kinds there are")?;
        let (properties_error, watches, supposed) = Default::default();
        let mut preview = Self {
            hub: Hub::new(settings, now()),
            properties_error,
            kube: kube.clone(),
            namespace: namespace.into(),
            kinds,
            watches,
            supposed,
            reads_deliveries: false,
            renderer: Renderer::guessing_kinds(),
            apis: Vec::new(),
        };
        preview.hub.handle(Input::Kinds(preview.kinds.clone()), now());
        for control in Control::ALWAYS
            .into_iter()
            .chain(preview.kinds.has_managed_clusters.then_some(Control::ManagedClusters))
        {
            preview.read_control(control, only).await?;
        }
        preview.settle().await?;
        Ok(preview)
    }

    /// Fetches and renders here what the hub does there, of all Deliveries or of `only` one. The hub's own
    /// API server stands in for each cluster's, but for its version.
    pub async fn render_deliveries(&mut self, only: Option<&str>) -> anyhow::Result<()> {
        let served = discover(&self.kube).await.context("cannot learn which kinds there are")?.versions;
        let api = |Served { resource: ResourceType { group, version, kind, plural }, namespaced, .. }| Api {
            group,
            version,
            kind,
            resource: plural,
            namespaced,
        };
        (self.apis, self.reads_deliveries) = (served.into_iter().map(api).collect(), true);
        for control in OF_DELIVERIES {
            self.read_control(control, only).await?;
        }
        self.settle().await
    }

    /// Goes on as if these objects had been written, and these kinds had come with them.
    pub async fn suppose(
        &mut self,
        kinds: Vec<Served>,
        objects: Vec<(ResourceType, RawObject)>,
    ) -> anyhow::Result<()> {
        self.kinds.served.extend(kinds);
        self.hub.handle(Input::Kinds(self.kinds.clone()), now());
        for (resource, object) in &objects {
            let present = || WatchEvent::Present(object.clone());
            for control in Control::ALWAYS.into_iter().chain([Control::ManagedClusters]) {
                let query = control.query(&self.namespace);
                if query.resource == *resource
                    && ["", &object.name.namespace].contains(&query.namespace.as_str())
                {
                    self.hub.handle(Input::Control(control, present()), now());
                }
            }
            if let Some((kind, id)) = self.watches.get(resource) {
                self.hub.handle(Input::Workload(kind.clone(), *id, present()), now());
            }
        }
        self.supposed.extend(objects);
        self.settle().await
    }

    async fn read_control(&mut self, control: Control, only: Option<&str>) -> anyhow::Result<()> {
        let mut query = control.query(&self.namespace);
        if let (Some(name), Control::Policies | Control::Bindings | Control::Deliveries) = (only, control) {
            query.fields = format!("metadata.name={name}");
        }
        let wrap = |event| Input::Control(control, event);
        let listed = match control {
            // They bear on no content.
            Control::Collectors | Control::Combined | Control::FleetReport => Ok(HashSet::new()),
            _ if OF_DELIVERIES.contains(&control) && !self.reads_deliveries => Ok(HashSet::new()),
            _ => self.list(&query, wrap).await,
        };
        let end = match (listed, control) {
            (Err(error), Control::Policies) if error.is_not_found() => {
                bail!("this API server has no BindingPolicies, so it is no hub; check --kubeconfig")
            }
            (Err(error), Control::PropertyConfigMaps | Control::PropertySecrets) => {
                WatchEvent::Failed(self.properties_error.insert(error).clone())
            }
            (listed, _) => end_of_list(listed, &query)?,
        };
        self.hub.handle(wrap(end), now());
        Ok(())
    }

    async fn read_workload(
        &mut self,
        kind: GroupKind,
        id: WatchId,
        resource: ResourceType,
    ) -> anyhow::Result<()> {
        let (query, wrap) = (Query::all(resource.clone()), |event| Input::Workload(kind.clone(), id, event));
        let mut end = end_of_list(self.list(&query, wrap).await, &query)?;
        for (_, object) in self.supposed.iter().filter(|(other, _)| *other == resource) {
            if let WatchEvent::Listed { names, .. } = &mut end {
                names.insert(object.name.clone());
            }
            self.hub.handle(wrap(WatchEvent::Present(object.clone())), now());
        }
        self.hub.handle(wrap(end), now());
        self.watches.insert(resource, (kind, id));
        Ok(())
    }

    async fn list(&mut self, query: &Query, wrap: impl Fn(WatchEvent) -> Input) -> Result<Names, ApiError> {
        let mut names = Names::new();
        let take = |object: RawObject| {
            names.insert(object.name.clone());
            self.hub.handle(wrap(WatchEvent::Present(object)), now());
        };
        list_each(&self.kube, query, take).await.map(|()| names)
    }

    async fn settle(&mut self) -> anyhow::Result<()> {
        if self.reads_deliveries {
            self.hub.suppose_connected(&self.apis);
        }
        // Time stands still meanwhile, so that nothing is polled or retried.
        let (mut has_news, start) = (true, now());
        while std::mem::take(&mut has_news) {
            for action in self.hub.poll(start) {
                match action {
                    Action::Watch(WatchChange::Start { kind, id, resource })
                    | Action::Fetch(Fetch { kind, watch: id, resource, .. }) => {
                        self.read_workload(kind, id, resource).await?
                    }
                    Action::Run(job @ Job::Render(_)) => {
                        self.hub.handle(Input::Done(calls::run(job).await), now())
                    }
                    Action::FetchSource(job) => {
                        let done = match self.hub.is_in_use(&job.key) {
                            true => workshop::fetch_without_writing(&self.kube, *job).await,
                            false => FetchDone {
                                order: job.order,
                                key: job.key,
                                result: Err("nothing uses it".into()),
                                public_key: None,
                            },
                        };
                        self.hub.handle(Input::SourceFetched(done), start)
                    }
                    Action::Render(job) => {
                        self.hub.handle(Input::Rendered(workshop::render(&self.renderer, *job).await), start)
                    }
                    _ => continue,
                }
                has_news = true;
            }
        }
        Ok(())
    }
}

type Names = HashSet<spokesync_runtime::Name>;

/// A kind that is not installed has no objects. Any other failure would make the answer a guess.
fn end_of_list(listed: Result<Names, ApiError>, query: &Query) -> anyhow::Result<WatchEvent> {
    let names = listed.or_else(|error| if error.is_not_found() { Ok(Names::new()) } else { Err(error) });
    let names = names.with_context(|| format!("cannot list {}", query.resource))?;
    Ok(WatchEvent::Listed { names, revision: Revision::default() })
}
