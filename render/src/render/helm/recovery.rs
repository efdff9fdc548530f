//! Replaces a newly generated value with the value that the cluster's objects have in the same place, if any.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::{
    certificate::{Certificate, pem_blocks},
    fields::{Fields, Landing},
    generated::{Call, Evidence, Generated, Pool, State, digest_of},
    rewrite::Product,
};

/// The highest bcrypt cost that is verified. A hash names its own cost, and a cost of 31 takes days to check.
const MAX_BCRYPT_COST: u32 = 12;

pub struct Recovery<'a> {
    pub evidence: &'a Evidence<'a>,
    pub live: &'a BTreeMap<String, Fields>,
    /// A certificate that is due for renewal by this time, in Unix seconds, is not taken from the cluster.
    pub renews_until: Option<i64>,
}

impl Recovery<'_> {
    /// Recovers the pool's fresh values from the live objects, and returns whether any has changed. This blocks the
    /// thread.
    pub fn run(&self, pool: &mut Pool) -> bool {
        // A value that the pool knows is never recovered. If it is in a new value's place, it has been turned down for
        // a reason.
        let known = pool.values.iter().filter(|value| matches!(value.state, State::Kept | State::Retired));
        let known =
            BTreeSet::from_iter(known.filter_map(|value| Some(value.texts().first()?.trim().to_lowercase())));
        let mut replaced = Vec::new();
        let mut placed = BTreeSet::new();
        for (call, landings) in self.evidence.calls.iter().zip(self.evidence.landings) {
            let value = &mut pool.values[call.value];
            let mut arguments = Value::from(call.arguments.clone());
            replace(&mut arguments, &replaced);
            let arguments = arguments.as_array().map_or(&[][..], Vec::as_slice);
            let made = value.texts();
            if !landings.is_empty()
                && let Some(text) = made.first()
            {
                placed.insert(text.clone());
            }
            if value.state != State::Fresh {
                continue;
            }
            let found = Vec::from_iter((0..made.len()).map(|part| self.find(landings, part)));
            let Some(first) = found[0].as_ref().filter(|text| !known.contains(&text.trim().to_lowercase()))
            else {
                continue;
            };
            // If the CA lands in no field, the cluster does not show which CA has signed the certificate.
            let ca = call.arguments.get(4).and_then(|ca| ca["Cert"].as_str());
            let has_unknown_ca = ca.is_some_and(|ca| !placed.contains(ca) && !self.lands(ca));
            if !self.is_valid(value, call, arguments, first, has_unknown_ca) {
                continue;
            }
            let lacks_its_key = found.contains(&None);
            if lacks_its_key && landings.iter().any(|landing| landing.part == 1) {
                // The output needs the certificate's key, and the cluster does not have it.
                continue;
            }
            let texts = Vec::from_iter(
                found.iter().zip(&made).map(|(found, made)| found.as_ref().unwrap_or(made).clone()),
            );
            value.value = match &texts[..] {
                [certificate, key] => json!({"Cert": certificate, "Key": key}).to_string(),
                _ => first.clone(),
            };
            value.lacks_its_key = lacks_its_key;
            value.state = State::Recovered;
            value.arguments = digest_of(arguments);
            placed.insert(first.clone());
            replaced.extend(made.into_iter().zip(texts));
        }
        !replaced.is_empty()
    }

    /// Whether the certificate is anywhere in the output. This finds a CA that the user has supplied, and no call has
    /// generated.
    fn lands(&self, certificate: &str) -> bool {
        let mut fields = self.evidence.objects.values().flat_map(Fields::values);
        fields.any(|field| field.layers.iter().any(|text| text.contains(certificate.trim())))
    }

    fn find(&self, landings: &[Landing], part: usize) -> Option<String> {
        let mut candidates = Vec::from_iter(landings.iter().filter(|landing| landing.part == part));
        // Secrets are searched first. In a release from an earlier spokesync, which kept only a Secret's values, copies
        // in other objects may differ.
        candidates.sort_by_key(|landing| {
            (!landing.place.object.starts_with("Secret/"), !landing.place.before.is_empty())
        });
        candidates.into_iter().find_map(|Landing { place, layer, range, .. }| {
            let text = |objects: &'_ BTreeMap<String, Fields>| {
                objects.get(&place.object)?.get(&place.path)?.layers.get(*layer).cloned()
            };
            counterpart(&text(self.evidence.objects)?, range.clone(), &place.before, &text(self.live)?)
        })
    }

    fn is_valid(
        &self,
        value: &Generated,
        call: &Call,
        arguments: &[Value],
        found: &str,
        has_unknown_ca: bool,
    ) -> bool {
        let text = |index: usize| arguments.get(index).and_then(Value::as_str).unwrap_or_default();
        let letter_counts = |text: &str| {
            text.chars().fold(BTreeMap::<_, usize>::new(), |mut counts, c| {
                *counts.entry(c).or_default() += 1;
                counts
            })
        };
        match (value.product(), call.function.as_str()) {
            (Some(Product::Text | Product::Key), _) => true,
            (Some(Product::Number), _) => found.parse::<i64>().is_ok(),
            (_, "shuffle") => letter_counts(found) == letter_counts(text(0)),
            (_, "bcrypt") => is_hash_of(found, text(0)),
            (_, "htpasswd") => {
                found.split_once(':').is_some_and(|(user, hash)| user == text(0) && is_hash_of(hash, text(1)))
            }
            (Some(Product::Certificate), function) => Certificate::parse(found).is_some_and(|certificate| {
                let ca = arguments.get(4).and_then(|ca| Certificate::parse(ca["Cert"].as_str()?));
                certificate.is_for(function, arguments)
                    && self.renews_until.is_none_or(|until| until < certificate.due())
                    && (has_unknown_ca || ca.is_none_or(|ca| certificate.is_issued_by(&ca)))
            }),
            _ => false,
        }
    }
}

fn is_hash_of(hash: &str, password: &str) -> bool {
    hash.parse::<bcrypt::HashParts>().is_ok_and(|parts| parts.get_cost() <= MAX_BCRYPT_COST)
        && bcrypt::verify(password, hash).unwrap_or(false)
}

fn replace(value: &mut Value, pairs: &[(String, String)]) {
    match value {
        Value::String(text) => {
            for (made, found) in pairs.iter().filter(|(made, _)| made.len() >= 4) {
                *text = text.replace(made, found);
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| replace(item, pairs)),
        Value::Object(members) => members.values_mut().for_each(|member| replace(member, pairs)),
        _ => {}
    }
}

/// Returns the text that `live` has in the place where `rendered` has `range`, which follows the text `before`. The
/// rest of the two texts may differ.
fn counterpart(rendered: &str, range: std::ops::Range<usize>, before: &str, live: &str) -> Option<String> {
    if let Some(index) = pem_blocks(rendered).iter().position(|block| *block == range) {
        return Some(format!("{}\n", &live[pem_blocks(live).get(index)?.clone()]));
    }
    let start = if range.start == before.len() && live.starts_with(before) {
        range.start
    } else {
        // The anchor is the longest ending of `before` that both texts have equally often.
        let mut anchors = before.char_indices().map(|(at, _)| &before[at..]);
        anchors.find_map(|anchor| {
            let ends =
                |text: &str| Vec::from_iter(text.match_indices(anchor).map(|(at, _)| at + anchor.len()));
            let ours = ends(rendered);
            let theirs = ends(live);
            if ours.len() != theirs.len() {
                return None;
            }
            let index = ours.iter().position(|end| *end == range.start)?;
            Some(theirs[index])
        })?
    };
    let rest = &live[start..];
    let after = &rendered[range.end..];
    let end = match after.chars().next() {
        None => rest.len(),
        Some(_) if rest.len() > after.len() && rest.ends_with(after) => rest.len() - after.len(),
        Some(next) if rest.get(range.len()..).is_some_and(|tail| tail.starts_with(next)) => range.len(),
        Some(next) if !next.is_alphanumeric() => rest.find(next)?,
        Some(_) => return None,
    };
    Some(rest[..end].to_owned())
        .filter(|found| !found.is_empty() && (after.is_empty() || !found.contains('\n')))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_found_although_the_text_around_it_has_changed() {
        for (rendered, live, expected) in [
            ("NEW", "old one", Some("old one")),
            ("db://app:NEW@new-host/db", "db://app:older@host/db", Some("older")),
            ("db://other:NEW@host", "db://app:old@host", Some("old")),
            ("a:\n  key: x\nb:\n  key: NEW\nc: 1", "z: 0\na:\n  key: x\nb:\n  key: old\n", Some("old")),
            ("xNEWy", "xoldery", Some("older")),
            ("first = 1\nsecret = NEW\n", "first = 1\nother = 2\nthird = 3\n", None),
            ("NEW", "", None),
        ] {
            let start = rendered.find("NEW").unwrap();
            assert_eq!(
                counterpart(rendered, start..start + 3, &rendered[..start], live).as_deref(),
                expected,
                "{rendered}"
            );
        }
    }
}
