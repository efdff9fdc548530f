//! Compares each cluster's desired state before and after a change, to find what the cluster gains, changes and loses.

use std::{
    cell::LazyCell,
    collections::{BTreeMap, BTreeSet, HashMap},
};

use serde_json::Value;
use spokesync_agent::object::{KnownSecrets, Mask};
use spokesync_api::names::ClusterName;
use spokesync_proto::{Clause, DesiredState, Directive, ObjectKey, Unit};
use spokesync_render::render::SecretFinder;

use super::{
    forecast::{self, Effect, Group, ObjectChange, text_diff},
    mask,
    retention::{is_retained, orphaned},
};

/// Groups the clusters by their changes. Groups that lose objects come first.
pub fn group(
    before: &BTreeMap<ClusterName, DesiredState>,
    after: &BTreeMap<ClusterName, DesiredState>,
    secrets: &SecretFinder,
) -> Vec<Group> {
    let nothing = DesiredState::new();
    let mut alike = HashMap::<_, (_, Vec<_>)>::new();
    // Most clusters of a fleet have the same two desired states, which are then compared once.
    for (cluster, new) in after {
        let desired_states = [before.get(cluster).unwrap_or(&nothing), new];
        let outline = desired_states.map(|desired| {
            Vec::from_iter(
                desired.iter().map(|(id, d)| (id, d.unit.as_ref().map(Unit::digest), &d.reserved.objects)),
            )
        });
        alike.entry(outline).or_insert((desired_states, Vec::new())).1.push(cluster.clone());
    }
    let mut groups = BTreeMap::<_, BTreeSet<_>>::new();
    for ([old, new], clusters) in alike.into_values() {
        groups.entry(compare(old, new, secrets)).or_default().extend(clusters);
    }
    forecast::groups(groups)
}

/// The objects that a cluster has, each with its clause. The clause is `None` for an object that a frozen policy keeps
/// in whatever state it was.
type Holdings<'a> = BTreeMap<&'a ObjectKey, Option<&'a Clause>>;

fn is_partial(directive: &Directive) -> bool {
    directive.terms.iter().flat_map(|terms| &terms.content).any(|content| content.partial)
}

fn compare(old: &DesiredState, new: &DesiredState, secrets: &SecretFinder) -> Vec<ObjectChange> {
    let mut before = Holdings::new();
    for directive in old.values() {
        for key in &directive.reserved.objects {
            before.entry(key).or_default();
        }
        for clause in directive.unit.iter().flat_map(Unit::clauses) {
            let held = before.entry(clause.key()).or_default();
            *held = held.filter(|other| other.create_only).or(Some(clause));
        }
    }
    let mut offered = BTreeMap::<_, &Clause>::new();
    let mut frozen = BTreeSet::new();
    let mut kept = BTreeSet::new();
    for (id, directive) in new {
        kept.extend(before.keys().copied().filter(|key| directive.reserved.objects.contains(key)));
        // A new `get` stage hides the stages after it from the preview. The unit's old objects may still come from
        // those stages, so they do not count as lost.
        if let Some(earlier) = old.get(id)
            && is_partial(directive)
            && !is_partial(earlier)
            && let Some(unit) = &earlier.unit
        {
            kept.extend(unit.clauses().map(Clause::key));
        }
        match (&directive.unit, old.get(id)) {
            (Some(unit), _) => {
                for clause in unit.clauses() {
                    let first = offered.entry(clause.key()).or_insert(clause);
                    if clause.create_only {
                        *first = clause;
                    }
                }
            }
            (None, Some(held)) => frozen.extend(
                held.unit.iter().flat_map(Unit::clauses).map(Clause::key).chain(&held.reserved.objects),
            ),
            (None, None) => {}
        }
    }

    let change = |effect, key: &ObjectKey, note: Option<&str>| ObjectChange {
        effect,
        object: key.to_string(),
        note: note.map(String::from),
        diff: String::new(),
    };
    let lost = before
        .keys()
        .filter(|key| !offered.contains_key(*key) && !kept.contains(*key) && !frozen.contains(*key));
    let orphaned = orphaned(old, new);
    let loss = |key: &&ObjectKey| {
        let stays = orphaned.contains(key)
            || before[key].is_some_and(|clause| is_retained(key, clause.manifest.json()));
        change(Effect::Lose, key, stays.then_some("it is no longer sent, and is left in place"))
    };
    let mut changes = Vec::from_iter(lost.map(loss));
    let clauses = before.values().flatten().chain(offered.values()).filter(|it| it.key().kind.is_secret());
    let known = KnownSecrets { secrets: clauses.map(|it| it.manifest.clone()).collect(), values: Vec::new() };
    let copies = LazyCell::new(|| Mask::of(&known));
    for (key, clause) in &offered {
        match before.get(key) {
            None => changes.push(change(Effect::Gain, key, None)),
            Some(Some(was)) if was.manifest.digest() == clause.manifest.digest() => {
                if was.create_only && !clause.create_only {
                    let note = "wherever it has been edited, as it is no longer createOnly";
                    changes.push(change(Effect::Change, key, Some(note)));
                }
            }
            Some(None) if frozen.contains(key) => {}
            Some(None) => {
                let note = "perhaps: it has not been deliverable, so its state is not known";
                changes.push(change(Effect::Change, key, Some(note)));
            }
            Some(Some(was)) => {
                let note = if clause.create_only {
                    Some("only where it is missing, as it is createOnly")
                } else if frozen.contains(key) {
                    Some("not while a frozen policy also sends it")
                } else {
                    None
                };
                changes.push(ObjectChange {
                    diff: copies
                        .as_ref()
                        .map(|copies| diff(was, clause, secrets, copies))
                        .unwrap_or_default(),
                    ..change(Effect::Change, key, note)
                });
            }
        }
    }
    changes.sort();
    changes
}

/// `copies` masks the values of the Secrets that are sent along.
fn diff(old: &Clause, new: &Clause, secrets: &SecretFinder, copies: &Mask) -> String {
    let [mut before, mut after] =
        [old, new].map(|clause| serde_json::from_slice::<Value>(clause.manifest.json()).unwrap_or_default());
    if new.key().kind.is_secret() {
        mask::secret([&mut before, &mut after]);
    } else {
        copies.versions(&new.key().kind, [&mut before, &mut after], false);
    }
    text_diff([before, after], secrets, 2)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::json;
    use spokesync_proto::{Directive, GroupKind, Manifest, Reserved};

    use spokesync_render::render::Secrets;

    use super::*;

    fn compare(old: &DesiredState, new: &DesiredState) -> Vec<ObjectChange> {
        super::compare(old, new, &Secrets::default().finder().unwrap())
    }

    fn set(objects: &[(&str, &str)]) -> Directive {
        let clause = |(name, value): &(&str, &str)| {
            let key = GroupKind::new("", "Secret").object("shop", name);
            let manifest = Arc::new(Manifest::new(
                key,
                "v1",
                "secrets",
                json!({"data": {"same": "hunter1", "value": value}, "metadata": {"annotations": {"dsn": value}}}),
            ));
            Clause::new(manifest)
        };
        Directive::set(objects.iter().map(clause).collect())
    }

    fn effects<const A: usize, const B: usize>(
        old: [(&str, Directive); A],
        new: [(&str, Directive); B],
    ) -> Vec<String> {
        let desired = |units: &[(&str, Directive)]| {
            units.iter().map(|(id, d)| ((*id).into(), d.clone().into())).collect()
        };
        compare(&desired(&old), &desired(&new))
            .iter()
            .map(|change| format!("{:?} {}", change.effect, change.object))
            .collect()
    }

    #[test]
    fn an_object_is_lost_only_when_no_policy_sends_or_keeps_it() {
        let a = || set(&[("a", "1")]);
        let hold = || Directive::hold(Reserved::default());
        assert_eq!(
            effects([("p", a())], [("p", set(&[("b", "1")]))]),
            ["Lose Secret/shop/a", "Gain Secret/shop/b"]
        );
        assert_eq!(effects([("p", a())], []), ["Lose Secret/shop/a"]);
        assert!(effects([("p", a())], [("q", a())]).is_empty());
        assert!(effects([("p", a())], [("p", hold())]).is_empty());
    }

    #[test]
    fn ending_create_only_is_a_change() {
        let plain = set(&[("a", "1")]);
        let once = plain
            .unit
            .iter()
            .flat_map(Unit::clauses)
            .map(|clause| Clause { create_only: true, ..clause.clone() });
        let once = Directive::set(once.collect());
        assert_eq!(effects([("p", once.clone())], [("p", plain.clone())]), ["Change Secret/shop/a"]);
        assert!(effects([("p", plain)], [("p", once)]).is_empty());
    }

    #[test]
    fn a_secrets_diff_shows_which_values_change_and_none_of_them() {
        let [old, new] = ["hunter2", "hunter3"]
            .map(|value| DesiredState::from([("p".into(), set(&[("a", value)]).into())]));
        let diff = &compare(&old, &new)[0].diff;
        assert!(
            !diff.contains("hunter") && diff.contains("\n+  value:") && diff.contains("\n   same:"),
            "{diff}"
        );
    }
}
