//! An Event for each change of an object's headline.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::{Duration, Instant},
};

use spokesync_runtime::{Event, Name, ResourceType};

use super::{Action, Control, Hub, instances::Instance, records::Table};
use crate::{debt::Debt, status::headline::Headline};

/// Five a second, after a first hundred. The rest are dropped: status says the same.
const EVENT_COST: Duration = Duration::from_millis(200);
const CREDIT: Duration = Duration::from_secs(20);

pub struct Events {
    /// The hash of each object's last headline.
    last: HashMap<(Control, Arc<str>), u64>,
    hasher: RandomState,
    /// Of other Events, and of warnings, which good news must not crowd out.
    budgets: [Debt; 2],
}

impl Events {
    pub fn new(now: Instant) -> Self {
        Self {
            last: HashMap::new(),
            hasher: RandomState::new(),
            budgets: [(); 2].map(|()| Debt::new(CREDIT, now)),
        }
    }
}

impl Hub {
    /// The object's name, UID and headline, if it exists. A policy speaks for its Binding.
    pub(super) fn headline(&self, control: Control, name: &str) -> Option<(&Name, &str, Option<Headline>)> {
        fn of<'a, Spec, Status>(
            table: &'a Table<Spec, Status>,
            name: &str,
            headline: impl Fn(&Status) -> Option<Headline>,
        ) -> Option<(&'a Name, &'a str, Option<Headline>)> {
            table
                .get(name)
                .map(|record| (&record.name, &*record.uid, record.status.as_ref().and_then(headline)))
        }
        match control {
            Control::Policies => of(&self.policies, name, Headline::of_binding),
            Control::Bindings if self.is_hand_made(name) => of(&self.bindings, name, Headline::of_binding),
            Control::Clusters => of(&self.clusters, name, Headline::of_cluster),
            Control::Transforms => {
                of(&self.transforms, name, |status| Some(Headline::of_errors(&status.errors)))
            }
            Control::Collectors => {
                of(&self.collectors, name, |status| Some(Headline::of_errors(&status.errors)))
            }
            Control::Sources => of(&self.sources, name, |status| Headline::of_source(&status.conditions)),
            Control::Packages => {
                of(&self.package_records, name, |status| Headline::of_source(&status.conditions))
            }
            Control::Deliveries => of(&self.delivery_records, name, Headline::of_delivery).or_else(|| {
                let (_, Instance { record, status, .. }) = self.instance(name)?;
                Some((&record.name, &*record.uid, Headline::of_delivery(status)))
            }),
            Control::Facades => {
                of(&self.facades.records, name, |status| Headline::of_source(&status.conditions))
            }
            Control::Grants => {
                of(&self.tenants.records, name, |status| Headline::of_source(&status.conditions))
            }
            _ => None,
        }
    }

    /// Instances go by `Control::Deliveries`.
    pub(super) fn resource_of(&self, control: Control, name: &str) -> ResourceType {
        self.instance(name)
            .and_then(|(facade, _)| facade.blueprint.resource.clone())
            .unwrap_or_else(|| control.resource())
    }

    /// This object has changed. What a hub finds at its start is no news.
    pub(super) fn announce(&mut self, control: Control, name: &Arc<str>) {
        let Some((object, uid, headline)) = self.headline(control, name) else {
            self.events.last.remove(&(control, name.clone()));
            return;
        };
        let Some(headline) = headline else { return };
        let (object, uid, hash) = (object.clone(), uid.to_owned(), self.events.hasher.hash_one(&headline));
        let Headline { is_warning, reason, message } = headline;
        if self.events.last.insert((control, name.clone()), hash) != Some(hash)
            && self.is_warm()
            && self.events.budgets[usize::from(is_warning)].affords(EVENT_COST, self.now.instant)
        {
            let (resource, name) = (self.resource_of(control, name), object);
            self.actions.push(Action::Announce(Event {
                resource,
                name,
                uid,
                is_warning,
                reason: reason.to_string(),
                message,
            }));
        }
    }
}
