//! What is wrong with a Source's Secrets, without keeping the Source from being fetched.

use std::collections::BTreeSet;

use spokesync_api::{SourceSpec, ValuesKind, names::WEBHOOK_TOKEN};
use spokesync_render::fetch::unused_keys;

use crate::model::ConfigCache;

const MAX_WARNINGS: usize = 10;

/// Returns `None` while some Secret has yet to be read.
pub fn warnings(spec: &SourceSpec, configs: &ConfigCache, is_a_tenants: bool) -> Option<Vec<String>> {
    spec.secrets().try_for_each(|name| configs.check(ValuesKind::Secret, name)).ok()?;
    let secret = |name: &str| configs.get(ValuesKind::Secret, name);
    let mut warnings = Vec::new();
    if let Some(name) = spec.decryption.as_ref().map(|decryption| &decryption.secret_ref.name)
        && secret(name).is_none()
    {
        warnings.push(format!("NoKeys: there is no Secret {name}, so no file can be decrypted"));
    }
    if let Some(name) = spec.webhook.as_ref().map(|webhook| &webhook.secret_ref.name)
        && secret(name)
            .and_then(|data| data.get(WEBHOOK_TOKEN))
            .is_none_or(|token| token.trim_ascii().is_empty())
    {
        warnings.push(format!(
            "NoToken: there is no Secret {name} with a key {WEBHOOK_TOKEN}, so the webhook refuses all"
        ));
    }
    for name in BTreeSet::from_iter(spec.secrets()) {
        for key in secret(name).into_iter().flat_map(|data| unused_keys(spec, name, data, is_a_tenants)) {
            warnings.push(format!("UnusedKey: this Source does not read the key {key} of Secret {name}"));
        }
    }
    warnings.truncate(MAX_WARNINGS);
    Some(warnings)
}
