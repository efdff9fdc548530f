//! Finds the objects that would be lost if a Namespace or a CRD were deleted. A resource that cannot be listed is never
//! assumed to be empty.

use spokesync_proto::{GroupKind, ObjectKey};
use spokesync_runtime::{
    ApiError, Kube, View,
    discovery::discover,
    watch::{Pages, Query},
};

use crate::object::is_incidental;

/// The first object that is a reason to keep `holder`.
pub async fn first_occupant(kube: &Kube, holder: &ObjectKey) -> Result<Option<ObjectKey>, ApiError> {
    let discovery = discover(kube).await?;
    let namespace = holder.kind.is_namespace().then_some(&*holder.name);
    let uncounted =
        |what: &str| ApiError::refused(503, format!("cannot tell what it holds: {what} is not served"));
    // A resource that cannot be watched is only a view of other resources, such as the metrics of Pods.
    let resources = discovery.resources.iter().filter(|served| match namespace {
        Some(_) => served.namespaced && served.watchable,
        None => served.resource.to_string() == *holder.name,
    });
    let resources: Vec<_> = resources.map(|served| &served.resource).collect();
    if resources.is_empty() {
        return Err(uncounted(&holder.name));
    }
    for resource in resources {
        let kind = GroupKind::new(&resource.group, &resource.kind);
        let query = Query {
            namespace: namespace.unwrap_or_default().into(),
            view: View::Metadata,
            ..Query::all(resource.clone())
        };
        let mut pages = Pages::new(kube, &query);
        while let Some(page) = pages.next().await? {
            let counts = |object: &&_| namespace.is_none() || !is_incidental(&kind, object, &discovery);
            if let Some(object) = page.objects.iter().filter(|object| !object.deleting).find(counts) {
                return Ok(Some(kind.object(&object.name.namespace, &object.name.name)));
            }
        }
    }
    if namespace.is_some()
        && let Some(group) = discovery.silent_groups.first()
    {
        return Err(uncounted(group));
    }
    Ok(None)
}
