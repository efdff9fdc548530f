//! What the agent would do if it were sent other units. It decides by the same rules as for a real write, and changes
//! no state. The shell reads each object, and makes the dry runs.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde_json::Value;

use spokesync_proto::{
    Clause, GroupKind, ObjectKey, Unit, UnitId,
    wire::{Terms, prospect::Effect, terms::Drift},
};
use spokesync_runtime::{ApiError, Identity, RawObject, ResourceType};

use crate::{
    object::{Hook, Origin, Removal, Retention, scale_target},
    state::{
        Agent,
        model::{
            io::Apply,
            prospect::{Proposal, Prospect},
            terms::{is_confidential, release_in},
            tracked::{Offer, Tracked},
        },
        objects::{
            autoscalers::keeps_replicas,
            kinds::{crd_of, resource_of},
            plan::{apply_task, exclusion, kept_fields, rivalry, terminating},
        },
    },
};

/// The prospects that are known from memory, and the objects that must be read first.
#[derive(Default)]
pub struct Outlook {
    pub known: Vec<Prospect>,
    pub candidates: Vec<Candidate>,
}

/// An object with the offers that it would have.
pub struct Candidate {
    pub key: ObjectKey,
    pub resource: ResourceType,
    /// The user as whom the object is read and written.
    pub identity: Identity,
    pub is_confidential: bool,
    pub is_scalable: bool,
    /// The CRD of the object's kind has yet to be written as some unit wants it.
    has_its_crd_coming: bool,
    /// The proposed objects that do not exist yet. The API server may refuse this object for want of one.
    newcomers: Arc<[ObjectKey]>,
    exists: bool,
    tracked: Tracked,
    /// The proposed units that offer the object.
    proposers: Vec<UnitId>,
    is_to_be_scaled: bool,
    repairs_drift: bool,
}

pub enum Verdict {
    Nothing,
    Stopped(Effect, String),
    /// The write to try. `is_made` is false if the agent would see the drift, and leave it.
    Write {
        apply: Box<Apply>,
        is_made: bool,
    },
}

/// The kind that the clause's object defines, if that is a CRD. The CRD's name would not do, as a preview can only guess
/// the plural of a kind that another component brings.
fn kind_defined_by(clause: &Clause) -> Option<GroupKind> {
    let json = clause.key().kind.is_crd().then(|| clause.manifest.json())?;
    let spec = serde_json::from_slice::<Value>(json).ok()?["spec"].take();
    Some(GroupKind::new(spec["group"].as_str()?, spec["names"]["kind"].as_str()?))
}

impl Agent {
    pub fn outlook(&self, proposals: &[Proposal]) -> Outlook {
        let mut offerers = BTreeMap::<&ObjectKey, Vec<&Proposal>>::new();
        for proposal in proposals {
            for clause in proposal.clauses() {
                offerers.entry(clause.key()).or_default().push(proposal);
            }
        }
        let mut outlook = Outlook::default();
        // Each key comes with the proposal that drops it, if it is not offered any more.
        let mut affected = BTreeMap::<ObjectKey, Option<&Proposal>>::new();
        for proposal in proposals.iter().filter(|proposal| !proposal.is_background) {
            affected.extend(proposal.clauses().map(|clause| (clause.key().clone(), None)));
            if !proposal.keeps_dropped {
                for key in self.keys_of(&proposal.unit).filter(|key| proposal.get(key).is_none()) {
                    affected.entry(key.clone()).or_insert(Some(proposal));
                }
            }
            outlook.known.extend(self.hook_prospects(proposal));
            let inheritance = proposal.content_terms().into_iter().flat_map(|content| &content.inheritance);
            for key in inheritance.filter_map(|clause| ObjectKey::from_wire(clause.key.as_ref()).ok()) {
                let is_wanted = offerers.contains_key(&key) || self.is_wanted(&key);
                if let Some(removal) = Removal::of(&key, Origin::Created, None).filter(|_| !is_wanted) {
                    outlook.known.push(Prospect::of_removal(
                        &key,
                        removal,
                        "Helm made it, and the chart lacks it",
                    ));
                }
            }
        }
        let proposed = BTreeSet::from_iter(proposals.iter().map(|proposal| &proposal.unit));
        let clauses = proposals.iter().flat_map(Proposal::clauses);
        let scaled = BTreeSet::from_iter(clauses.filter_map(|it| scale_target(it.key(), it.manifest.json())));
        let changed =
            || proposals.iter().flat_map(Proposal::clauses).filter(|clause| !self.has_applied(clause));
        let defined = BTreeSet::from_iter(changed().filter_map(kind_defined_by));
        let newcomers =
            Arc::<[_]>::from_iter(changed().map(Clause::key).filter(|key| self.live(key).is_none()).cloned());
        outlook.known.extend(changed().flat_map(|clause| self.reload_prospects(clause)));
        for (key, dropper) in affected {
            let offering = offerers.get(&key).map_or(&[][..], Vec::as_slice);
            let tracked = self.supposing(&key, &proposed, offering);
            if let Some(dropper) = dropper.filter(|_| !tracked.is_wanted()) {
                outlook.known.extend(self.removal_prospect(&key, dropper));
                continue;
            }
            let Some(mut candidate) = self.candidate(key, tracked, offering) else { continue };
            let crd = crd_of(&candidate.resource);
            candidate.has_its_crd_coming =
                defined.contains(&candidate.key.kind) || self.is_wanted(&crd) && self.live(&crd).is_none();
            candidate.newcomers = newcomers.clone();
            candidate.is_to_be_scaled =
                scaled.contains(&candidate.key) || self.is_to_be_scaled(&candidate.key);
            outlook.candidates.push(candidate);
        }
        outlook
    }

    fn has_applied(&self, clause: &Clause) -> bool {
        self.live(clause.key()).is_some_and(|live| live.stamp == Some(clause.manifest.digest()))
    }

    /// The workloads whose pods would restart, if the clause changes a ConfigMap or a Secret that they reload.
    fn reload_prospects(&self, clause: &Clause) -> Vec<Prospect> {
        let key = clause.key();
        let users = BTreeSet::from_iter(self.reloads.users(key));
        let data_of = |clause: &Clause| {
            let mut object: Value = serde_json::from_slice(clause.manifest.json()).unwrap_or_default();
            ["data", "binaryData", "stringData"].map(|field| object.get_mut(field).map(Value::take))
        };
        let present = self.objects.get(key).and_then(Tracked::choice);
        if users.is_empty() || present.is_some_and(|offer| data_of(&offer.clause) == data_of(clause)) {
            return Vec::new();
        }
        let restart =
            |user| Prospect::new(user, Effect::Change, format!("its pods would restart, as {key} changes"));
        users.iter().map(restart).collect()
    }

    /// The objects that a unit wants now, or has dropped and not yet removed.
    fn keys_of(&self, id: &UnitId) -> impl Iterator<Item = &ObjectKey> + use<'_> {
        let content = self.receiver.units().get(id).and_then(|unit| unit.content.as_ref());
        let leftovers = self.runs.all.get(id).map(|run| &run.to_prune);
        content.into_iter().chain(leftovers).flat_map(Unit::clauses).map(Clause::key)
    }

    /// The object with the offers that it would have. Its state on the cluster is left out.
    fn supposing(&self, key: &ObjectKey, proposed: &BTreeSet<&UnitId>, offering: &[&Proposal]) -> Tracked {
        let mut supposed = Tracked::default();
        if let Some(tracked) = self.objects.get(key) {
            let others = tracked.offers.iter().filter(|(id, _)| !proposed.contains(id));
            supposed.offers.extend(others.map(|(id, offer)| (id.clone(), offer.clone())));
            supposed.confirmed = tracked.confirmed;
            supposed.holder.clone_from(&tracked.holder);
        }
        for proposal in offering {
            let Some(clause) = proposal.get(key) else { continue };
            let offer = Offer { owns: proposal.owns, ..self.offer_under(proposal.terms.as_ref(), clause) };
            supposed.offers.insert(proposal.unit.clone(), offer);
        }
        supposed
    }

    /// Returns `None` for a hook, and for an object that is known to stay as it is.
    fn candidate(&self, key: ObjectKey, tracked: Tracked, offering: &[&Proposal]) -> Option<Candidate> {
        let own = offering.iter().find(|proposal| !proposal.is_background);
        let offer = match own {
            Some(proposal) => tracked.offers.get(&proposal.unit),
            None if offering.is_empty() => tracked.choice(),
            None => None,
        };
        let offer = offer.filter(|offer| !offer.clause.is_hook())?;
        let is_in_step = self.objects.get(&key).is_some_and(|now| {
            now.live.as_ref().is_some_and(|live| live.stamp == Some(offer.digest()))
                && now.drift.is_none()
                && !now.must_be_claimed(offer)
        });
        let is_undisputed = tracked.offers.values().all(|other| other.digest() == offer.digest());
        // A tenant has yet to show that it may write the object.
        let is_proven = own.is_none_or(|own| {
            offer.identity.is_none()
                || self.objects.get(&key).is_some_and(|now| now.offers.contains_key(&own.unit))
        });
        if is_in_step && is_undisputed && is_proven {
            return None;
        }
        let mode = own.and_then(|proposal| proposal.terms.as_ref()).map_or(Drift::Correct, Terms::drift);
        Some(Candidate {
            resource: resource_of(&offer.clause),
            identity: offer.identity.clone(),
            is_confidential: self.is_confidential(&key)
                || is_confidential(&key, offering.iter().filter_map(|proposal| proposal.content_terms())),
            is_scalable: offer.options.is_scalable,
            has_its_crd_coming: false,
            newcomers: Arc::default(),
            exists: self.live(&key).is_some(),
            is_to_be_scaled: false,
            repairs_drift: mode == Drift::Correct && !offer.options.tolerates_drift,
            proposers: offering.iter().filter(|it| !it.is_background).map(|it| it.unit.clone()).collect(),
            tracked,
            key,
        })
    }

    fn removal_prospect(&self, key: &ObjectKey, dropper: &Proposal) -> Option<Prospect> {
        let tracked = self.objects.get(key).filter(|_| !self.unverified.is_void(key, &dropper.unit))?;
        let live = tracked.live.as_ref().filter(|live| !live.deleting)?;
        let forbids_pruning =
            tracked.offers.get(&dropper.unit).is_some_and(|offer| offer.options.forbids_pruning);
        let removal = Removal::of(key, live.origin, if forbids_pruning { Some(false) } else { live.prune })?;
        let removal =
            if self.would_orphan(dropper) { Removal::Release(Retention::Orphaned) } else { removal };
        Some(Prospect::of_removal(key, removal, ""))
    }

    fn would_orphan(&self, proposal: &Proposal) -> bool {
        let terms = proposal.terms.as_ref().or_else(|| Some(&self.runs.all.get(&proposal.unit)?.terms));
        proposal.content.is_none() && terms.is_some_and(|terms| terms.orphans)
    }

    /// The hooks that would run.
    fn hook_prospects(&self, proposal: &Proposal) -> Vec<Prospect> {
        let present = self.receiver.units().get(&proposal.unit).and_then(|unit| unit.content.as_ref());
        if present == proposal.content.as_ref() || self.would_orphan(proposal) {
            return Vec::new();
        }
        let has_been_ready = self.runs.all.get(&proposal.unit).is_some_and(|run| run.has_been_ready);
        let mut prospects = Vec::new();
        for clause in
            proposal.content.as_ref().or(present).into_iter().flat_map(Unit::clauses).flat_map(Clause::hooks)
        {
            let release = proposal.terms.as_ref().and_then(|terms| release_in(terms, &clause));
            let is_upgrade =
                release.map_or(has_been_ready, |release| release.is_upgrade || release.is_installed);
            let events = match (&proposal.content, is_upgrade) {
                (None, _) => ["pre-delete", "post-delete"],
                (Some(_), true) => ["pre-upgrade", "post-upgrade"],
                (Some(_), false) => ["pre-install", "post-install"],
            };
            let hook = Hook::of(&clause.manifest);
            let due = Vec::from_iter(events.into_iter().filter(|event| hook.runs_at(event)));
            if !due.is_empty() {
                prospects.push(Prospect::new(clause.key(), Effect::Hook, due.join(", ")));
            }
        }
        prospects
    }
}

impl Candidate {
    /// The prospect for an object that the API server refuses only for want of something that comes with it.
    pub fn excuse(&self, error: &ApiError) -> Option<Prospect> {
        let message = error.to_string().to_lowercase();
        let is_missed = |key: &&ObjectKey| {
            let (kind, name) = (key.kind.kind().to_lowercase(), &key.name);
            let is_not_found = message.contains(&kind) && message.contains(&format!("\"{name}\" not found"));
            **key != self.key && (is_not_found || message.contains(&format!("no {kind} with name {name} ")))
        };
        let note = match self.newcomers.iter().find(is_missed) {
            Some(key) => format!("not checked, as it needs {key}, which does not exist yet"),
            None if self.has_its_crd_coming && error.code() != Some(403) && error.status().is_some() => {
                "not checked, as its CRD has yet to be applied".into()
            }
            None => return None,
        };
        let exists = self.exists || self.tracked.live.is_some();
        Some(Prospect::new(&self.key, if exists { Effect::Change } else { Effect::Create }, note))
    }

    /// Decides what would be done, given the object as it is now.
    pub fn decide(&mut self, object: Option<&RawObject>, is_autoscaled: bool, hub_id: &str) -> Verdict {
        self.tracked.live = object.map(|object| self.tracked.read(&self.key, object, hub_id));
        let Self { key, tracked, .. } = &*self;
        let mut offers = self.proposers.iter().filter_map(|unit| tracked.offers.get(unit));
        if let Some(problem) = offers.find_map(|offer| rivalry(tracked, offer)) {
            return Verdict::Stopped(Effect::Conflict, problem.message);
        }
        let Some((unit, offer)) = tracked.winner().filter(|(_, offer)| !offer.options.is_skipped) else {
            return Verdict::Nothing;
        };
        if tracked.is_left_alone() && !tracked.must_be_claimed(offer) {
            return Verdict::Nothing;
        }
        let live = tracked.live.as_ref();
        if let Some(live) = live.filter(|live| live.deleting) {
            return Verdict::Stopped(Effect::Refuse, terminating(live).message);
        }
        if live.is_some_and(|live| live.suspended) {
            return Verdict::Stopped(
                Effect::Conflict,
                "it is suspended by an annotation on the cluster".into(),
            );
        }
        if let Some(problem) = live.and_then(exclusion).or_else(|| tracked.forbidden_adoption(offer)) {
            return Verdict::Stopped(Effect::Conflict, problem.message);
        }
        let keeps_replicas = keeps_replicas(key, offer, live, is_autoscaled, || self.is_to_be_scaled);
        let apply = apply_task(key, tracked, unit.clone(), offer, kept_fields(offer, keeps_replicas), false);
        let has_only_drifted = live.and_then(|live| live.stamp).or(tracked.confirmed) == Some(offer.digest())
            && !tracked.must_be_claimed(offer);
        Verdict::Write { apply: apply.into(), is_made: self.repairs_drift || !has_only_drifted }
    }
}
