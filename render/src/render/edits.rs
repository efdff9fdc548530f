//! What a `kustomize` stage sets in its kustomization. Flux and Argo CD edit the kustomization itself, and a second one
//! above it would not give the same result: a component's objects, for one, would miss the first one's labels.

use serde_json::{Value, json};
use spokesync_api::Kustomize;
use spokesync_runtime::to_yaml;

use crate::yaml;

pub struct Edits<'a> {
    pub spec: &'a Kustomize,
    /// The folders of `spec.components`, from the artifact's root.
    pub components: &'a [String],
    pub namespace: Option<&'a str>,
}

impl Edits<'_> {
    /// The edited text of the kustomization at `path`, or `None` if it can be used as it is.
    pub fn of_file(&self, path: &str, content: &[u8]) -> anyhow::Result<Option<String>> {
        let mut documents = yaml::documents(path, content)?.into_iter().map(|(_, document)| document);
        let original = documents.find(Value::is_object).unwrap_or(json!({}));
        let mut edited = original.clone();
        self.apply(&mut edited, &format!("./{}", "../".repeat(path.matches('/').count())));
        // The kustomization above sets the namespace too, which is enough unless this one copies a namespace.
        if let Some(namespace) = self.namespace
            && ["replacements", "transformers", "vars"].iter().any(|field| original.get(field).is_some())
        {
            edited["namespace"] = namespace.into();
        }
        Ok((edited != original).then(|| to_yaml(&edited)))
    }

    /// Makes all edits but the namespace. `root` leads from the kustomization to the artifact's root.
    pub fn apply(&self, kustomization: &mut Value, root: &str) {
        let Kustomize { images, name_prefix, name_suffix, .. } = self.spec;
        for (field, text) in [("namePrefix", name_prefix), ("nameSuffix", name_suffix)] {
            if !text.is_empty() {
                kustomization[field] = json!(text);
            }
        }
        let list =
            |kustomization: &Value, field: &str| kustomization[field].as_array().cloned().unwrap_or_default();
        if !images.is_empty() {
            let mut all = list(kustomization, "images");
            for image in images {
                match all.iter_mut().find(|own| own["name"] == *image.name) {
                    Some(own) => *own = json!(image),
                    None => all.push(json!(image)),
                }
            }
            kustomization["images"] = all.into();
        }
        if !self.components.is_empty() {
            let mut all = list(kustomization, "components");
            let added = self.spec.components.iter().zip(self.components);
            let new = Vec::from_iter(added.filter(|(written, _)| !all.contains(&json!(written))));
            all.extend(new.into_iter().map(|(_, folder)| json!(format!("{root}{folder}"))));
            kustomization["components"] = all.into();
        }
    }
}
