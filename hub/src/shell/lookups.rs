//! The limit on what a `get` stage reads from the hub's API server.

use spokesync_hub_core::model::without_private_secrets;
use spokesync_runtime::watch::Query;

/// Restricts a query to what a `get` stage may read on the hub. The query's namespace is already that of the stage's
/// owner.
pub fn confine(query: Query) -> Result<Query, String> {
    if query.namespace.is_empty() {
        return Err(format!(
            "{} is cluster-scoped, and on the hub only the owner's namespace can be read",
            query.resource.kind
        ));
    }
    Ok(without_private_secrets(query))
}
