//! Which steps a revision may enter, and what a cluster that has nothing gets meanwhile.

use spokesync_api::{AwaitedApproval, Newcomer, Revision};

use super::decider::{Decider, MAX_LISTED};

impl<'a> Decider<'a> {
    /// The first step up to `step` that needs an approval which the revision lacks. A revision that is not in the
    /// history yet has none.
    fn first_unapproved(&self, step: usize, revision: Option<&Revision>) -> Option<&'a str> {
        let guarded = self.input.strategy.steps[..=step].iter().filter(|rules| rules.needs_approval);
        guarded.map(|rules| &*rules.name).find(|name| !revision.is_some_and(|it| it.is_approved_for(name)))
    }

    pub fn is_approved(&self, step: usize) -> bool {
        self.first_unapproved(step, self.input.in_effect).is_none()
    }

    /// The step whose approval some cluster of `step` waits for, if any does.
    pub fn missing_approval(&self, step: usize) -> Option<&'a str> {
        let is_behind = self.steps[step].iter().any(|cluster| cluster.content != cluster.target);
        if is_behind { self.first_unapproved(step, self.input.in_effect) } else { None }
    }

    /// The approval that can be given for `step` to go on.
    pub fn awaited_approval(&self, step: usize) -> Option<AwaitedApproval> {
        Some(AwaitedApproval {
            step: self.missing_approval(step)?.into(),
            revision: self.input.in_effect?.number,
        })
    }

    /// The clusters that are to get the last revision that was approved for their step.
    pub fn newcomers(&self) -> Vec<Newcomer> {
        let last_approved = |step| {
            let mut good = self.input.history.iter().filter(|revision| !revision.result.is_bad());
            good.find(|revision| self.first_unapproved(step, Some(revision)).is_none())
        };
        let substitutes = Vec::from_iter(
            (0..self.steps.len()).map(|step| if self.is_approved(step) { None } else { last_approved(step) }),
        );
        let mut newcomers = Vec::new();
        for cluster in self.input.clusters {
            if cluster.lacks_content
                && !self.admissions.contains_key(cluster.name)
                && let Some(revision) = substitutes[cluster.step]
            {
                newcomers.push(Newcomer { cluster: cluster.name.into(), revision: revision.number });
            }
        }
        newcomers.truncate(MAX_LISTED);
        newcomers
    }
}
