//! A core that is shown the API server once, and of whose actions only the reads are carried out. With
//! it the command line answers by the hub's own code.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, bail};
use bytes::Bytes;
use spokesync_expression::lookup::read_once;
use spokesync_proto::{
    GroupKind,
    wire::{Api, Lookup},
};
use spokesync_render::render::{Access, Renderer, Sandbox};
use spokesync_runtime::{
    ApiError, Kube, Name, RawObject, ResourceType, Revision,
    discovery::{Served, discover},
    watch::{Query, WatchEvent, list_each},
};

use super::{calls, engine::now, kinds::read_kinds, workshop};
use crate::{
    combine,
    deliver::FetchDone,
    jobs::Job,
    resolve::{Kinds, WatchChange, WatchId},
    state::{Action, Control, Feed, Fetch, Hub, Input, Now, Settings},
};

const OF_DELIVERIES: [Control; 4] =
    [Control::Sources, Control::Packages, Control::Deliveries, Control::Facades];

pub struct Preview {
    pub hub: Hub,
    /// Why properties cannot be read. Templates that need them then fail here, though not on the hub.
    pub properties_error: Option<ApiError>,
    kube: Kube,
    kinds: Kinds,
    watches: BTreeMap<ResourceType, (GroupKind, WatchId)>,
    feeds: BTreeMap<Feed, Query>,
    /// The one Delivery or instance that is read.
    only: Option<Name>,
    /// They stand in for what the API server has.
    supposed: Vec<(ResourceType, RawObject)>,
    /// They count as gone, with what Kubernetes would delete along with them.
    deleted: HashSet<(String, Name)>,
    lookups: Vec<(Bytes, Lookup)>,
    reads_deliveries: bool,
    renderer: Renderer,
    /// What stands in for the kinds that each cluster serves, if anything is to be rendered.
    apis: Option<Vec<Api>>,
}

impl Preview {
    /// `namespace` is the hub's own. With `only`, no other policy or Binding is looked at.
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
            is_preview: true,
            sandbox: Some(Sandbox::of_this_program()?.into()),
            ..Settings::default()
        };
        let kinds = read_kinds(kube).await.context("cannot learn which kinds there are")?;
        let (properties_error, watches, supposed) = Default::default();
        let mut preview = Self {
            hub: Hub::new(settings, now()),
            properties_error,
            kube: kube.clone(),
            kinds,
            feeds: BTreeMap::new(),
            only: None,
            watches,
            supposed,
            deleted: HashSet::new(),
            lookups: Vec::new(),
            reads_deliveries: false,
            renderer: Renderer::guessing_kinds(),
            apis: None,
        };
        preview.hub.handle(Input::Kinds(preview.kinds.clone()), now());
        for control in Control::ALWAYS {
            preview.read_control(control, only).await?;
        }
        preview.settle().await?;
        Ok(preview)
    }

    /// Fetches and renders here what the hub does there, of all Deliveries and instances or of `only` one. The hub's own
    /// API server stands in for each cluster's, but for its version.
    pub async fn render_deliveries(&mut self, only: Option<&Name>) -> anyhow::Result<()> {
        self.apis = Some(workshop::served_apis(&self.kube).await?);
        self.read_deliveries(only).await
    }

    /// Likewise, but it fetches and renders nothing.
    pub async fn read_deliveries(&mut self, only: Option<&Name>) -> anyhow::Result<()> {
        (self.only, self.reads_deliveries) = (only.cloned(), true);
        for control in OF_DELIVERIES {
            self.read_control(control, None).await?;
        }
        self.settle().await
    }

    fn narrowed(&self, query: Query) -> Query {
        self.only.as_ref().map_or(query.clone(), |name| Query::one(query.resource, name))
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
            for control in
                Control::ALWAYS.into_iter().filter(|control| covers(&control.query(), resource, object))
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
        self.supposed.extend(objects);
        self.look_up_again().await
    }

    /// Goes on as if these objects had been deleted.
    pub async fn suppose_deleted(&mut self, objects: Vec<(ResourceType, RawObject)>) -> anyhow::Result<()> {
        self.deleted
            .extend(objects.into_iter().map(|(resource, object)| (resource.to_string(), object.name)));
        for control in Control::ALWAYS {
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

    async fn read_control(&mut self, control: Control, only: Option<&str>) -> anyhow::Result<()> {
        let query = match (only, control) {
            (Some(name), Control::Policies | Control::Bindings) => {
                Query::one(control.resource(), &Name::global(name))
            }
            (_, Control::Deliveries) => self.narrowed(control.query()),
            _ => control.query(),
        };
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
            (listed, _) => self.end_of_list(listed, &query).await?,
        };
        self.hub.handle(wrap(end), now());
        Ok(())
    }

    /// With what is supposed.
    async fn read(&mut self, query: &Query, wrap: impl Fn(WatchEvent) -> Input) -> anyhow::Result<()> {
        let listed = self.list(query, &wrap).await;
        let mut end = self.end_of_list(listed, query).await?;
        for (_, object) in self.supposed.iter().filter(|(resource, object)| covers(query, resource, object)) {
            if let WatchEvent::Listed { names, .. } = &mut end {
                names.insert(object.name.clone());
            }
            self.hub.handle(wrap(WatchEvent::Present(object.clone())), now());
        }
        self.hub.handle(wrap(end), now());
        Ok(())
    }

    async fn list(&mut self, query: &Query, wrap: impl Fn(WatchEvent) -> Input) -> Result<Names, ApiError> {
        let mut names = Names::new();
        let take = |object: RawObject| {
            if is_deleted(&self.deleted, &query.resource, &object) {
                return;
            }
            names.insert(object.name.clone());
            self.hub.handle(wrap(WatchEvent::Present(object)), now());
        };
        list_each(&self.kube, query, take).await.map(|()| names)
    }

    /// A kind that is not installed has no objects. Only discovery can say so, as a proxy answers 404 too. Any other
    /// failure would make the answer a guess.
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
        let finding = read_once(&self.kube, &lookup, workshop::confine, stand_in).await;
        self.hub.handle(Input::LookedUp(id.clone(), finding, String::new()), now);
        self.lookups.push((id, lookup));
    }

    async fn settle(&mut self) -> anyhow::Result<()> {
        self.apis.iter().for_each(|apis| self.hub.suppose_connected(apis));
        // Time stands still meanwhile, so that nothing is polled or retried.
        let (mut has_news, start) = (true, now());
        while std::mem::take(&mut has_news) {
            for action in self.hub.poll(start) {
                match action {
                    Action::Watch(WatchChange::Start { kind, id, resource })
                    | Action::Fetch(Fetch { kind, watch: id, resource, .. }) => {
                        self.read(&Query::all(resource.clone()), |event| {
                            Input::Workload(kind.clone(), id, event)
                        })
                        .await?;
                        self.watches.insert(resource, (kind, id));
                    }
                    // These bear on no content.
                    Action::Follow(Feed::ClusterApi, _) => continue,
                    Action::Follow(Feed::Configs(..), _) | Action::FetchSource(_) if self.apis.is_none() => {
                        continue;
                    }
                    Action::Follow(feed, Some(query)) => {
                        let query =
                            if matches!(feed, Feed::Instances(_)) { self.narrowed(query) } else { query };
                        self.read(&query, |event| Input::Followed(feed.clone(), event)).await?;
                        self.feeds.insert(feed, query);
                    }
                    Action::LookUp(id, Some(lookup)) => self.look_up(id, lookup, start).await,
                    Action::Run(job @ (Job::Render(_) | Job::Combine(combine::Job::Compile(..)))) => {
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
                    Action::Render(mut job) => {
                        job.request.access = Access::None;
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

type Names = HashSet<Name>;

fn is_deleted(deleted: &HashSet<(String, Name)>, resource: &ResourceType, object: &RawObject) -> bool {
    let has = |resource: &str, name: Name| deleted.contains(&(resource.into(), name));
    let own = resource.to_string();
    let is_a_policys = own == "bindings.control.kubestellar.io" && object.controlled;
    !deleted.is_empty()
        && (has(&own, object.name.clone())
            || has("namespaces", Name::global(&object.name.namespace))
            || has("customresourcedefinitions.apiextensions.k8s.io", Name::global(&own))
            || is_a_policys && has("bindingpolicies.control.kubestellar.io", object.name.clone()))
}

fn covers(query: &Query, resource: &ResourceType, object: &RawObject) -> bool {
    query.resource == *resource
        && ["", &object.name.namespace].contains(&query.namespace.as_str())
        && query
            .fields
            .split(',')
            .filter_map(|field| field.strip_prefix("metadata.name="))
            .all(|name| name == object.name.name)
}
