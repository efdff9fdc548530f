use std::sync::Arc;

use spokesync_proto::GroupKind;
use spokesync_runtime::Name;

/// Of a Source, a Package or a Delivery: `namespace/name`. Of an instance: `namespace/Kind.group:name`.
pub type Key = Arc<str>;

pub fn key(namespace: &str, name: &str) -> Key {
    format!("{namespace}/{name}").into()
}

pub fn instance_key(kind: &GroupKind, name: &Name) -> Key {
    format!("{}/{}.{}:{}", name.namespace, kind.kind(), kind.group(), name.name).into()
}

pub fn namespace_of(key: &str) -> &str {
    key.split('/').next().unwrap_or_default()
}

pub fn name_of(key: &str) -> &str {
    key.rsplit(['/', ':']).next().unwrap_or_default()
}

/// If it is an instance's.
pub fn kind_of(key: &str) -> Option<GroupKind> {
    let (kind, group) = key.split_once('/')?.1.split_once(':')?.0.split_once('.')?;
    Some(GroupKind::new(group, kind))
}

/// For messages, such as `Delivery shop`.
pub fn title(key: &str) -> String {
    format!("{} {}", kind_of(key).as_ref().map_or("Delivery", GroupKind::kind), name_of(key))
}
