//! A core that is shown the API server once, and of whose actions only the reads are carried out. With
//! it the command line answers by the hub's own code.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, bail};
use spokesync_proto::GroupKind;
use spokesync_runtime::{
    ApiError, Kube, RawObject, ResourceType, Revision,
    discovery::Served,
    watch::{Query, WatchEvent, list_each},
};

use super::{calls, engine::now, kinds::read_kinds};
use crate::{
    jobs::Job,
    resolve::{Kinds, WatchChange, WatchId},
    state::{Action, Control, Fetch, Hub, Input, Settings},
};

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
}

impl Preview {
    /// `namespace` is the hub's own. With `only`, no other policy or Binding is looked at.
    pub async fn load(kube: &Kube, namespace: &str, only: Option<&str>) -> anyhow::Result<Self> {
        let settings = Settings {
            namespace: namespace.into(),
            cluster_uid: kube.cluster_uid().await.context("cannot read the Namespace kube-system")?,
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
                if query.resource == *resource && query.namespace == object.name.namespace {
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
        if let (Some(name), Control::Policies | Control::Bindings) = (only, control) {
            query.fields = format!("metadata.name={name}");
        }
        let wrap = |event| Input::Control(control, event);
        let listed = match control {
            // They bear on no content.
            Control::Collectors | Control::Combined | Control::FleetReport => Ok(HashSet::new()),
            Control::Sources | Control::Deliveries | Control::ConfigMaps | Control::Secrets => {
                Ok(HashSet::new())
            }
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
        let mut has_news = true;
        while std::mem::take(&mut has_news) {
            for action in self.hub.poll(now()) {
                match action {
                    Action::Watch(WatchChange::Start { kind, id, resource })
                    | Action::Fetch(Fetch { kind, watch: id, resource, .. }) => {
                        self.read_workload(kind, id, resource).await?
                    }
                    Action::Run(job @ Job::Render(_)) => {
                        self.hub.handle(Input::Done(calls::run(job).await), now())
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
