//! What a unit's terms say of its objects and releases, and which parts of them outlast the next terms.

use std::collections::BTreeSet;

use bytes::Bytes;
use spokesync_proto::{
    Clause, ObjectKey,
    wire::{ContentTerms, Release, Terms},
};

/// Whether the object is a Secret, or one of these contents says that it holds a secret value.
pub fn is_confidential<'a>(key: &ObjectKey, contents: impl IntoIterator<Item = &'a ContentTerms>) -> bool {
    key.kind.is_secret() || is_listed(key, contents.into_iter().flat_map(confidential_in))
}

fn confidential_in(content: &ContentTerms) -> impl Iterator<Item = &String> {
    content.releases.iter().flat_map(|release| &release.confidential).chain(&content.confidential)
}

pub fn is_listed<'a>(key: &ObjectKey, mut listed: impl Iterator<Item = &'a String>) -> bool {
    listed.any(|listed| listed == "*" || *listed == key.to_string())
}

/// The value of `ContentTerms::once_confidential` for the terms that follow `earlier`.
fn once_confidential(earlier: &ContentTerms, terms: &ContentTerms) -> Vec<String> {
    const MAX_KEYS: usize = 1000;
    let present = BTreeSet::from_iter(confidential_in(terms));
    let former = confidential_in(earlier).filter(|key| !present.contains(key));
    let keys = BTreeSet::from_iter(former.chain(&earlier.once_confidential).cloned());
    if keys.len() > MAX_KEYS { vec!["*".into()] } else { keys.into_iter().collect() }
}

/// The release that a clause belongs to, under these terms.
pub fn release_in<'a>(terms: &'a Terms, clause: &Clause) -> Option<&'a Release> {
    let mut releases = terms.content.iter().flat_map(|content| &content.releases);
    releases.find(|release| !release.is_dropped && release.wave == clause.wave())
}

pub fn is_named(release: &Release, namespace: &str, name: &str) -> bool {
    release.namespace == namespace && release.name == name
}

/// The terms, reduced to the fields that bear on the unit's objects.
pub fn essence(terms: &Terms) -> Terms {
    Terms {
        awaited_sources: Vec::new(),
        may_last: false,
        lookups: Vec::new(),
        footprint: Default::default(),
        reserves_next: false,
        departs: false,
        ..terms.clone()
    }
}

/// Returns the new terms, completed with the parts of the earlier terms that must outlast them.
pub fn succeed(earlier: Option<ContentTerms>, mut terms: ContentTerms) -> ContentTerms {
    let earlier = earlier.unwrap_or_default();
    let inputs = |terms: &ContentTerms| terms.rendition.as_ref().map(|rendition| rendition.inputs.clone());
    if terms.rendition.is_some() && inputs(&terms) == inputs(&earlier) && terms.releases.is_empty() {
        let ContentTerms { releases, inheritance, confidential, secret_values, once_confidential, .. } =
            earlier;
        return ContentTerms {
            releases,
            inheritance,
            confidential,
            secret_values,
            once_confidential,
            ..terms
        };
    }
    terms.once_confidential = once_confidential(&earlier, &terms);
    // The records are copied, because a slice would keep the whole frame alive.
    for release in &mut terms.releases {
        release.record = Bytes::copy_from_slice(&release.record);
    }
    let names = BTreeSet::from_iter(earlier.releases.iter().map(|old| (old.name.clone(), old.chart.clone())));
    for old in earlier.releases {
        // A successor is the same release, perhaps with another chart.
        let is_its_successor = |new: &&mut Release| {
            is_named(new, &old.namespace, &old.name)
                && (new.chart == old.chart || !names.contains(&(new.name.clone(), new.chart.clone())))
        };
        match terms.releases.iter_mut().find(is_its_successor) {
            Some(new) => new.is_installed |= old.is_installed,
            None => terms.releases.push(Release { is_dropped: true, ..old }),
        }
    }
    terms
}
