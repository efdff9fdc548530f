use std::sync::Arc;

/// Names a namespaced object, such as a Source or a Package, as `namespace/name`.
pub type Key = Arc<str>;

pub fn key(namespace: &str, name: &str) -> Key {
    format!("{namespace}/{name}").into()
}

pub fn namespace_of(key: &str) -> &str {
    key.split_once('/').map_or("", |(namespace, _)| namespace)
}

pub fn name_of(key: &str) -> &str {
    key.split_once('/').map_or(key, |(_, name)| name)
}
