//! Which render a component needs for one cluster, and the result of that render.

use std::{collections::BTreeMap, sync::Arc};

use prost::Message;
use serde_json::{Value, json};
use spokesync_api::{Reason, UnitState};
use spokesync_proto::{
    Digest, RELEASE_PROTOCOL_VERSION, UnitId,
    wire::{Answer, Holding},
};
use spokesync_render::render::{Access, Content, LookupRequest, Reader, Rendered, Request, Wait};

use super::{
    component::{Choice, CompiledComponent},
    context::ClusterContext,
    lookups::Lookups,
    on_cluster::RenderKey,
    renders::Renders,
    variants::template_context,
};
use crate::{
    model::{Status, key},
    packages::Platform,
};

/// The render that one component needs for the cluster.
pub struct Need<'a> {
    pub component: &'a CompiledComponent,
    pub choice: Result<Choice<'a>, Status>,
    pub key: Option<RenderKey>,
}

/// The render that one component needs for the cluster, with its result so far.
pub struct Draft<'a> {
    pub component: &'a CompiledComponent,
    pub choice: Option<Choice<'a>>,
    pub key: Option<RenderKey>,
    pub result: Result<&'a Rendered, Status>,
    pub gets: Vec<Arc<LookupRequest>>,
    /// See `OrderCandidate::may_lack_an_object`.
    pub may_lack_an_object: bool,
}

/// What a render waits for, if it has stopped before its last stage.
pub fn waiting(rendered: &Rendered) -> Option<Status> {
    let (stage, wait) = rendered.wait.as_ref()?;
    Some(match wait {
        Wait::Unread => Status::pending(Reason::Reading, format!("{stage}: its object has yet to be read")),
        Wait::Absent(cause) | Wait::Later(cause) => {
            Status::pending(Reason::WaitingForValues, format!("{stage}: {cause}"))
        }
    })
}

impl<'a> ClusterContext<'a> {
    /// Asks for the component's render, unless the component is suspended. If `reads_again` is set, a chart is rendered
    /// again.
    pub fn need(
        &self,
        component: &'a CompiledComponent,
        reads_again: bool,
        renders: &mut Renders,
        lookups: &Lookups,
    ) -> Need<'a> {
        let choice = self.choose(component);
        let key = if component.is_suspended {
            None
        } else if component.recipe.as_ref().is_err_and(|obstacle| obstacle.state == UnitState::Pending) {
            // A fetch usually brings the same content again, so the earlier render is kept while the fetch runs.
            self.earlier_component(&component.unit).and_then(|earlier| earlier.render)
        } else {
            choice
                .as_ref()
                .ok()
                .and_then(|choice| self.request(&component.unit, *choice, reads_again, renders, lookups))
        };
        Need { component, choice, key }
    }

    fn choose(&self, component: &'a CompiledComponent) -> Result<Choice<'a>, Status> {
        component.recipe.as_ref().map_err(Status::clone)?;
        let (Some(apis), Some(facts)) = (&self.cluster.apis, &self.cluster.facts) else {
            return Err(Status::pending(
                Reason::Rendering,
                "the cluster has yet to say which kinds it serves",
            ));
        };
        let permits = |name: &str| {
            let Some(lender) = &component.lender else { return true };
            self.packages
                .get(&key(lender, name))
                .is_some_and(|package| self.access.covers_package(&package.labels))
        };
        let platform =
            Platform { kubernetes_version: &facts.server_version, apis: &apis.list, permits: &permits };
        component.choose(self.cluster.holding(&component.unit), platform)
    }

    fn request(
        &self,
        unit: &UnitId,
        Choice { recipe, digest: recipe_digest, .. }: Choice<'_>,
        reads_again: bool,
        renders: &mut Renders,
        lookups: &Lookups,
    ) -> Option<RenderKey> {
        let apis = self.cluster.apis.as_ref()?;
        let facts = self.cluster.facts.as_ref()?;
        let earlier = self.earlier_component(unit);
        let context = if recipe.reads_the_cluster() {
            template_context(self.name, self.cluster, self.annotations)
        } else {
            Value::Null
        };
        let asks_the_cluster = recipe.has_chart() && self.speaks(RELEASE_PROTOCOL_VERSION);
        let addressee =
            if asks_the_cluster { json!([self.name, self.cluster.join_id()]) } else { Value::Null };
        let is_shared = context.is_null() && !asks_the_cluster;
        let identity = if is_shared { String::new() } else { self.delivery.identity(&self.access) };
        let mut answers = BTreeMap::new();
        for get in earlier.iter().flat_map(|earlier| &earlier.gets) {
            if let Some(result) = lookups.result(self.name, get) {
                answers.insert(get.digest, result.clone());
            }
        }
        let encoded = answers.iter().flat_map(|(get, result)| {
            Answer { id: get.to_wire(), finding: Some(result.clone()) }.encode_length_delimited_to_vec()
        });
        let mut specs = self.delivery.spec.components.iter();
        let runs_tests = self
            .step
            .is_some_and(|step| specs.any(|spec| spec.name == recipe.component.name && step.tests(spec)));
        let inputs = Digest::of_parts([
            &[u8::from(runs_tests)][..],
            &Vec::from_iter(encoded),
            identity.as_bytes(),
            recipe_digest.as_bytes(),
            apis.digest.as_bytes(),
            facts.server_version.as_bytes(),
            context.to_string().as_bytes(),
            addressee.to_string().as_bytes(),
        ]);

        // Only a chart's render depends on what the cluster has. A dry run needs the objects themselves.
        let holding = if recipe.has_chart() { self.cluster.holding(unit) } else { None };
        let rendition = if self.delivery.spec.dry_run {
            None
        } else {
            holding.and_then(|holding| holding.rendition.as_ref())
        };
        // What the cluster holds is taken into account only when the inputs change, so that a unit which becomes ready
        // causes no new render.
        let earlier_key = earlier.and_then(|earlier| earlier.render).filter(|key| key.inputs == inputs);
        let still_holds = |key: &RenderKey| match renders.result(key.render) {
            Some(Ok(Rendered { content: Content::OnTheCluster, rendition: assumed, .. })) => {
                self.cluster.holdings.is_none() || rendition == assumed.as_ref()
            }
            _ => !(reads_again && asks_the_cluster),
        };
        if let Some(kept) = earlier_key.filter(still_holds) {
            return Some(kept);
        }
        self.cluster.holdings.as_ref()?;
        let once_ready = holding.filter(|holding| holding.has_been_ready);
        let holding = Holding {
            has_been_ready: once_ready.is_some(),
            install_inputs: once_ready.map(|holding| holding.install_inputs.clone()).unwrap_or_default(),
            rendition: rendition.cloned(),
            ..Holding::default()
        };
        let replaced = earlier_key.map(|key| key.render).unwrap_or_default();
        let render = Digest::of_parts([inputs.as_bytes(), &holding.encode_to_vec(), replaced.as_bytes()]);
        let unsent = renders.rendered(replaced).map(|rendered| rendered.releases.clone()).unwrap_or_default();
        renders.request(&self.delivery.id, self.name, render, || Request {
            unsent,
            runs_tests,
            recipe: Arc::clone(recipe),
            cluster: context,
            kubernetes_version: facts.server_version.clone(),
            apis: apis.list.clone(),
            identity,
            answers,
            access: if asks_the_cluster { Access::Through(Reader::default()) } else { Access::TooOld },
            unit: unit.to_string(),
            holding,
            attempt: self.delivery.attempt.clone(),
            regenerate_at: self.delivery.regenerate_at(),
        });
        Some(RenderKey { inputs, render })
    }

    pub fn draft<'r>(&self, Need { component, choice, key }: Need<'r>, renders: &'r Renders) -> Draft<'r> {
        let outcome = key.and_then(|key| renders.result(key.render));
        let rendered = match (&choice, outcome) {
            (Err(obstacle), _) => Err(obstacle.clone()),
            (Ok(_), None) => Err(Status::pending(Reason::Rendering, "it is being rendered")),
            (Ok(_), Some(Err(failure))) if failure.reason == Reason::Unreachable => {
                Err(Status::pending(Reason::Reading, &failure.message))
            }
            (Ok(_), Some(Err(failure))) => Err(Status::failed(failure.reason.clone(), &failure.message)),
            (Ok(_), Some(Ok(rendered))) => Ok(rendered),
        };
        let gets = match (&rendered, self.earlier_component(&component.unit)) {
            (Ok(rendered), _) => rendered.lookups.clone(),
            // The lookups are kept, as the failure may come from a lookup's answer, and end with the next answer.
            (Err(_), Some(earlier)) if key.is_some() => earlier.gets.clone(),
            (Err(_), _) => Vec::new(),
        };
        // If a partial render has nothing to add, a hold is better: the agent then goes on repairing all that it has.
        let result = rendered.and_then(|rendered| match waiting(rendered) {
            Some(wait) if wait.reason == Reason::Reading || rendered.object_count() == 0 => Err(wait),
            _ => Ok(rendered),
        });
        let choice = choice.ok();
        let may_lack_an_object = choice.is_some_and(|choice| choice.recipe.has_chart())
            && matches!(outcome, Some(Err(failure)) if failure.is_transient && failure.reason != Reason::Unreachable);
        Draft { component, choice, key, result, gets, may_lack_an_object }
    }
}
