//! The job that transforms one object and expands it for some clusters.

use std::{collections::HashMap, sync::Arc};

use serde_json::Value;
use spokesync_api::names::ClusterName;
use spokesync_expression::contained;
use spokesync_proto::Manifest;

use super::{
    template::{Reads, Templates},
    transform::{self, Removal},
};
use crate::{clusters::Properties, model::sliced};

/// All that an object's rendering depends on, apart from the clusters' properties.
#[derive(Clone, PartialEq)]
pub struct Recipe {
    /// The object after the built-in transforms.
    pub source: Arc<Manifest>,
    pub removals: Arc<[Removal]>,
}

/// An object after its CustomTransforms.
pub enum Form {
    /// The object has no templates, so every cluster gets this manifest.
    Shared(Arc<Manifest>),
    /// The manifest still has its templates, so no cluster may get it as it is.
    Templated(Arc<Manifest>, Reads),
    Failed(String),
}

pub type Expansion = Result<Arc<Manifest>, Vec<String>>;

pub struct CustomizeJob {
    pub recipe: Recipe,
    pub clusters: Vec<(ClusterName, Arc<Properties>)>,
}

pub struct CustomizeDone {
    pub recipe: Recipe,
    pub form: Form,
    /// The expansions for as many of the job's clusters as there was time for.
    pub expansions: Vec<(ClusterName, Arc<Properties>, Expansion)>,
}

impl CustomizeJob {
    pub fn run(self) -> CustomizeDone {
        let Recipe { source, removals } = &self.recipe;
        let is_secret = source.key.kind.is_secret();
        let manifest =
            |object| Arc::new(Manifest::new(source.key.clone(), &source.version, &source.resource, object));
        let transformed = contained(|| {
            let mut object: Value = serde_json::from_slice(source.json()).map_err(|_| "it cannot be read")?;
            transform::apply(removals, &mut object).map(|()| object)
        });
        let mut expansions = Vec::new();
        let form = match transformed.map(|object| Templates::find(object, is_secret)) {
            Err(cause) => Form::Failed(cause),
            Ok(Err(object)) => Form::Shared(manifest(object)),
            Ok(Ok(templates)) => {
                // Clusters with the same result share one copy.
                let mut distinct = HashMap::new();
                for (cluster, properties) in sliced(self.clusters) {
                    let values = properties.visible_to(is_secret).map_err(|cause| vec![cause]);
                    let expansion = values.and_then(|values| templates.expand(values)).map(manifest);
                    let expansion =
                        expansion.map(|new| Arc::clone(distinct.entry(new.digest()).or_insert(new)));
                    expansions.push((cluster, properties, expansion));
                }
                Form::Templated(manifest(templates.object().clone()), templates.reads())
            }
        };
        CustomizeDone { recipe: self.recipe, form, expansions }
    }
}
