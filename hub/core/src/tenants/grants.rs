//! Which namespaces may reach which clusters, and as whom.

use std::{collections::BTreeMap, sync::Arc};

use spokesync_api::TenantGrantSpec;
use spokesync_runtime::Labels;

use crate::model::Selector;

pub struct Grant {
    spec: TenantGrantSpec,
    namespaces: Vec<Selector>,
    clusters: Vec<Selector>,
    packages: Vec<Selector>,
}

impl Grant {
    pub fn compile(spec: &TenantGrantSpec) -> Result<Self, String> {
        let mut errors = Vec::new();
        let grant = Self {
            namespaces: Selector::compile_all(
                &spec.namespace_selectors,
                "spec.namespaceSelectors",
                &mut errors,
            ),
            clusters: Selector::compile_all(&spec.cluster_selectors, "spec.clusterSelectors", &mut errors),
            packages: Selector::compile_all(&spec.package_selectors, "spec.packageSelectors", &mut errors),
            spec: spec.clone(),
        };
        if errors.is_empty() { Ok(grant) } else { Err(errors[..errors.len().min(5)].join("; ")) }
    }

    pub fn covers_namespace(&self, labels: &Labels) -> bool {
        Selector::any_matches(&self.namespaces, labels)
    }

    pub fn covers_cluster(&self, labels: &Labels) -> bool {
        Selector::any_matches(&self.clusters, labels)
    }
}

#[derive(Default)]
pub struct Tenancy {
    /// The grants by name, which is also their order of precedence. A grant that is not valid has its error here.
    grants: BTreeMap<Arc<str>, Result<Arc<Grant>, String>>,
    /// The namespaces that some grant covers, each with the grants that cover it. The hub's own namespace is never
    /// among them.
    tenants: BTreeMap<Arc<str>, Vec<Arc<Grant>>>,
}

/// What a namespace may do on one cluster.
#[derive(Clone)]
pub struct TenantAccess<'a> {
    /// The user that the agent acts as. The empty string means the agent itself.
    pub identity: String,
    pub max_priority: i32,
    grants: Vec<&'a Grant>,
}

#[derive(Debug, PartialEq)]
pub enum Refusal {
    NotGranted,
    /// No valid grant gives access, but an invalid one may be meant to. So what the namespace has on the cluster stays.
    InDoubt,
}

impl TenantAccess<'_> {
    pub fn of_the_system() -> Self {
        Self { identity: String::new(), max_priority: i32::MAX, grants: Vec::new() }
    }

    pub fn covers_package(&self, labels: &Labels) -> bool {
        self.grants.iter().any(|grant| Selector::any_matches(&grant.packages, labels))
    }
}

impl Tenancy {
    pub fn grant(&self, name: &str) -> Option<&Result<Arc<Grant>, String>> {
        self.grants.get(name)
    }

    /// Sets a grant, or removes it if `spec` is `None`. Returns whether the namespaces must be updated.
    pub fn set_grant(&mut self, name: &Arc<str>, spec: Option<&Result<TenantGrantSpec, String>>) -> bool {
        let Some(spec) = spec else { return self.grants.remove(name).is_some() };
        if let (Some(Ok(known)), Ok(spec)) = (self.grants.get(name), spec)
            && known.spec == *spec
        {
            return false;
        }
        self.grants.insert(name.clone(), spec.clone().and_then(|spec| Grant::compile(&spec)).map(Arc::new));
        true
    }

    /// Works out which grants cover a namespace. `labels` is `None` for a namespace that is gone. Returns whether the
    /// namespace's grants have changed.
    pub fn update(&mut self, namespace: &Arc<str>, labels: Option<&Labels>) -> bool {
        let covers = |grant: &&Arc<Grant>| labels.is_some_and(|labels| grant.covers_namespace(labels));
        let grants = Vec::from_iter(self.grants.values().flatten().filter(covers).cloned());
        let earlier = self.tenants.remove(namespace).unwrap_or_default();
        let is_same = grants.iter().map(Arc::as_ptr).eq(earlier.iter().map(Arc::as_ptr));
        if !grants.is_empty() {
            self.tenants.insert(namespace.clone(), grants);
        }
        !is_same
    }

    fn grants_of(&self, namespace: &str) -> impl Iterator<Item = &Grant> + use<'_> {
        self.tenants.get(namespace).into_iter().flatten().map(|grant| &**grant)
    }

    pub fn is_tenant(&self, namespace: &str) -> bool {
        self.tenants.contains_key(namespace)
    }

    pub fn has_grant(&self, namespace: &str, grant: &str) -> bool {
        let named = self.grants.get(grant).and_then(|grant| grant.as_deref().ok());
        named.is_some_and(|named| self.grants_of(namespace).any(|grant| std::ptr::eq(grant, named)))
    }

    pub fn has_doubts(&self) -> bool {
        self.grants.values().any(Result::is_err)
    }

    pub fn may_enrol(&self, namespace: &str) -> bool {
        self.grants_of(namespace).any(|grant| grant.spec.enroll)
    }

    pub fn may_use_package(&self, namespace: &str, labels: &Labels) -> bool {
        self.grants_of(namespace).any(|grant| Selector::any_matches(&grant.packages, labels))
    }

    pub fn access(&self, namespace: &str, cluster: &Labels) -> Result<TenantAccess<'_>, Refusal> {
        let grants = Vec::from_iter(self.grants_of(namespace).filter(|grant| grant.covers_cluster(cluster)));
        let first =
            grants.first().ok_or(if self.has_doubts() { Refusal::InDoubt } else { Refusal::NotGranted })?;
        Ok(TenantAccess {
            identity: first.spec.service_account.user(namespace),
            max_priority: first.spec.max_priority,
            grants,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(text: &str) -> Labels {
        serde_saphyr::from_str(text).unwrap()
    }

    fn tenancy(grants: &[(&str, &str)]) -> Tenancy {
        let mut tenancy = Tenancy::default();
        for (name, rest) in grants {
            let spec = serde_saphyr::from_str(&format!(
                "{{namespaceSelectors: [{{matchLabels: {{team: a}}}}], {rest}}}"
            ));
            tenancy.grants.insert((*name).into(), Grant::compile(&spec.unwrap()).map(Arc::new));
        }
        assert!(tenancy.update(&"a".into(), Some(&labels("{team: a}"))));
        assert!(!tenancy.update(&"a".into(), Some(&labels("{team: a, more: x}"))));
        assert!(!tenancy.update(&"b".into(), Some(&labels("{team: b}"))));
        tenancy
    }

    #[test]
    fn the_first_grant_by_name_gives_identity_and_priority_and_each_gives_its_packages_on_its_own_clusters() {
        let tenancy = tenancy(&[
            (
                "dev",
                "clusterSelectors: [{matchLabels: {env: dev}}], packageSelectors: [{}], maxPriority: 200, serviceAccount: {name: x, namespace: y}",
            ),
            (
                "wide",
                "clusterSelectors: [{matchExpressions: [{key: env, operator: Exists}]}], packageSelectors: [{matchLabels: {tier: stable}}]",
            ),
        ]);
        let seen = |cluster| {
            let access = tenancy.access("a", &labels(cluster)).unwrap();
            (access.covers_package(&labels("{tier: beta}")), access.identity, access.max_priority)
        };
        assert_eq!(seen("{env: dev}"), (true, "system:serviceaccount:y:x".into(), 200));
        assert_eq!(seen("{env: prod}"), (false, "system:serviceaccount:a:spokesync-tenant".into(), 100));
        assert_eq!(tenancy.access("a", &Labels::new()).err(), Some(Refusal::NotGranted));
        assert_eq!(tenancy.access("b", &labels("{env: dev}")).err(), Some(Refusal::NotGranted));
        assert!(!tenancy.may_enrol("a"));
    }

    #[test]
    fn an_invalid_grant_gives_nothing_and_takes_nothing() {
        let tenancy = tenancy(&[
            ("good", "clusterSelectors: []"),
            ("bad", "clusterSelectors: [{matchLabels: {'a b': c}}]"),
        ]);
        assert_eq!(tenancy.access("a", &Labels::new()).err(), Some(Refusal::InDoubt));
    }
}
