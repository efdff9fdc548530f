//! Wires the parts. `handle` gives each input to the part that owns it, which only records it. `poll` then runs the
//! pipeline once, so that changes with one cause reach a cluster together, and starts the writes that are due.

use std::{collections::BTreeSet, sync::Arc, time::Instant};

use bytes::Bytes;
use spokesync_api::{Right, ValuesKind, names::ClusterName};
use spokesync_proto::{GroupKind, LookupResult};
use spokesync_render::fetch::PostError;
use spokesync_runtime::{ApiError, RawObject, watch::WatchEvent};

use crate::{
    assignments::Assignments,
    clusters::Clusters,
    deletions::Deletions,
    deliveries::{CompiledSpecs, Deliveries, Upstream, UpstreamChanges},
    effects::{
        Action, BodyCache, CatchUpFor, Certified, CertifyJob, Effects, FetchDone, FetchPurpose, LoadError,
        MeasureDone, RenderDone, RequestId, Sending, SweepJob, SweepResult,
    },
    enrolment::Enrolments,
    facades::Facades,
    feedback::Feedback,
    history::{Recorder, Replays, Review},
    job::{Done, Job},
    model::{
        AgentInfo, ControlKind, Key, Kinds, Now, OptionalWatch, OwnerId, Recording, Report, RevisionId,
        Settings, WatchId, Write, WriteKey,
    },
    notifiers::{NotifierInputs, Notifiers},
    packages::Packages,
    placement::{Fleet, Placements},
    policies::{Policies, StatusInputs},
    publisher::Publisher,
    queue::Due,
    reports::{Probed, ReportInputs, ReportedChanges, Reports},
    requests::{Approvals, Inspections, SignIns},
    rollout::{Trials, request_decisions},
    sources::Sources,
    standing::Standings,
    tenants::Tenants,
    view::View,
};

pub enum Input {
    Control(ControlKind, WatchEvent),
    /// Answers `Action::Follow`.
    Followed(OptionalWatch, WatchEvent),
    /// Answers `Action::Watch`.
    Workload(GroupKind, WatchId, WatchEvent),
    /// Answers `Action::ReadBodies`, once for each object.
    Body(BodyCache, RawObject),
    Kinds(Kinds),
    /// Answers `Action::LookUp`, any number of times. The string is the resourceVersion of the object that was read.
    LookedUp(Bytes, LookupResult, String),
    /// Answers `Action::CatchUp`.
    CaughtUp(CatchUpFor, Result<(), String>),
    /// Answers `Action::FindMarks`.
    MarksFound(GroupKind),
    /// Answers `Action::CheckInstallation`.
    StillInstalled,
    /// Answers `Action::Fetch`.
    Fetched(FetchDone),
    /// Answers `Action::Render`.
    Rendered(Box<RenderDone>),
    /// Answers `Action::SaveRevision`.
    RevisionSaved {
        id: RevisionId,
        may_succeed_later: bool,
    },
    /// Answers `Action::LoadRevision`.
    RevisionLoaded(RevisionId, Result<Recording, LoadError>),
    /// Has a preview show an owner at this revision.
    SupposedRevision(OwnerId, i64),
    /// Answers `Action::Vouch`.
    Vouched(RequestId, Result<(), String>),
    /// Answers `Action::Certify`.
    Certified(CertifyJob, Result<Certified, String>),
    /// Answers `Action::Measure`.
    Measured(MeasureDone),
    /// Answers `Action::Notify`.
    Notified(Sending, Result<(), PostError>),
    /// Answers `Action::InstallAgent`.
    Installed(Key, Result<(), String>),
    /// Answers `Action::Sweep`.
    Swept(Box<SweepJob>, SweepResult),
    Probed(Probed),
    /// Answers `Action::Write`, with the object's new resourceVersion.
    Written(WriteKey, Result<String, ApiError>),
    /// Answers `Hub::next_job`.
    Done(Done),
    Connected(ClusterName, AgentInfo),
    Reported(ClusterName, Report),
    Disconnected(ClusterName),
}

impl Input {
    /// Wraps an event of the watch that feeds this cache.
    pub fn of_watch(cache: BodyCache, event: WatchEvent) -> Self {
        match cache {
            BodyCache::Workload(kind, id) => Self::Workload(kind, id, event),
            BodyCache::Configs(kind, namespace) => {
                Self::Followed(OptionalWatch::Configs(kind, namespace), event)
            }
        }
    }
}

pub struct Hub {
    settings: Arc<Settings>,
    fx: Effects,
    /// The kinds whose first list the hub still waits for.
    unlisted: BTreeSet<ControlKind>,
    clusters: Clusters,
    tenants: Tenants,
    placements: Placements,
    trials: Trials,
    sources: Sources,
    packages: Packages,
    facades: Facades,
    approvals: Approvals,
    inspections: Inspections,
    sign_ins: SignIns,
    replays: Replays,
    recorder: Recorder,
    policies: Policies,
    deliveries: Deliveries,
    deletions: Deletions,
    publisher: Publisher,
    feedback: Feedback,
    enrolments: Enrolments,
    reports: Reports,
    notifiers: Notifiers,
}

// These are macros and not methods, so that they borrow only the parts that they name.
macro_rules! fleet {
    ($hub:ident) => {
        Fleet { clusters: &$hub.clusters, placements: &$hub.placements }
    };
}

macro_rules! upstream {
    ($hub:ident) => {
        Upstream {
            fleet: fleet!($hub),
            tenants: &$hub.tenants,
            sources: &$hub.sources,
            packages: &$hub.packages,
            facades: &$hub.facades,
            replays: &$hub.replays,
        }
    };
}

macro_rules! assignments {
    ($hub:ident) => {
        Assignments::new(fleet!($hub), &$hub.facades, &$hub.policies, &$hub.deliveries)
    };
}

macro_rules! review {
    ($hub:ident) => {
        Review { recorder: &mut $hub.recorder, trials: &mut $hub.trials, approvals: &$hub.approvals }
    };
}

macro_rules! standings {
    ($hub:ident) => {
        Standings { facades: &$hub.facades, policies: &$hub.policies, deliveries: &$hub.deliveries }
    };
}

macro_rules! notifier_inputs {
    ($hub:ident) => {
        NotifierInputs {
            clusters: &$hub.clusters,
            tenants: &$hub.tenants,
            sources: &$hub.sources,
            standings: standings!($hub),
        }
    };
}

macro_rules! report_inputs {
    ($hub:ident) => {
        ReportInputs {
            fleet: fleet!($hub),
            sources: &$hub.sources,
            facades: &$hub.facades,
            policies: &$hub.policies,
            deliveries: &$hub.deliveries,
            assignments: assignments!($hub),
            deletions: &$hub.deletions,
            enrolments: &$hub.enrolments,
        }
    };
}

impl Hub {
    pub fn new(settings: Settings, now: Now) -> Self {
        let settings = Arc::new(settings);
        Self {
            fx: Effects::new(now),
            unlisted: ControlKind::ALL.iter().copied().filter(|kind| kind.row().is_awaited).collect(),
            clusters: Clusters::new(settings.clone()),
            tenants: Tenants::new(settings.clone()),
            placements: Placements::new(settings.clone()),
            trials: Trials::default(),
            sources: Sources::new(settings.clone()),
            packages: Packages::new(settings.clone()),
            facades: Facades::new(settings.clone()),
            approvals: Approvals::new(settings.clone()),
            inspections: Inspections::new(settings.clone()),
            sign_ins: SignIns::new(settings.clone()),
            replays: Replays::new(settings.clone()),
            recorder: Recorder::new(settings.clone()),
            policies: Policies::new(settings.clone()),
            deliveries: Deliveries::new(settings.clone()),
            deletions: Deletions::new(settings.clone()),
            publisher: Publisher::new(settings.clone()),
            feedback: Feedback::default(),
            enrolments: Enrolments::new(settings.clone()),
            reports: Reports::new(settings.clone(), now.instant),
            notifiers: Notifiers::new(settings.clone()),
            settings,
        }
    }

    /// Derives the consequences of all inputs so far, and returns the actions for the shell to carry out.
    pub fn poll(&mut self, now: Now) -> Vec<Action> {
        self.fx.set_time(now);
        // The hub decides nothing until all the objects that configure it have been listed once.
        if self.is_warm() || self.unlisted.is_empty() && self.clusters.is_loaded() && self.tenants.is_loaded()
        {
            self.run_pipeline();
        }
        if self.is_warm() {
            self.start_writes();
        }
        self.fx.take_actions()
    }

    fn run_pipeline(&mut self) {
        let fx = &mut self.fx;
        if fx.end_grace() {
            self.clusters.end_grace(fx);
            self.policies.end_grace(fleet!(self), fx);
            self.deliveries.end_grace(fx);
            self.feedback.end_grace(fx);
        }

        // What the hub knows about the fleet.
        let cluster_changes = self.clusters.take_changes();
        let clusters = (&self.clusters, &cluster_changes);
        let tenant_changes = self.tenants.sync(&cluster_changes, fx);
        let tenants = (&self.tenants, &tenant_changes);
        let facade_changes = self.facades.sync(fx);

        // Specs come first, as they say which clusters, Sources and values are needed.
        let CompiledSpecs { mut selectors, mut demands, mut plans } =
            self.deliveries.compile((&self.facades, &facade_changes), fx);
        let has_other_specs = !selectors.is_empty();
        selectors.extend(self.policies.selectors());
        demands.extend(self.packages.compile(tenants, fx));
        demands.extend(self.enrolments.take_demands());
        demands.extend(self.notifiers.demands());
        plans.extend(self.policies.plans());
        let placement_changes = self.placements.sync(selectors, clusters, tenants, fx.now());
        demands.extend(self.deliveries.choose_variants(fleet!(self), &cluster_changes, &placement_changes));
        let source_changes = self.sources.sync(demands, tenants, fx);
        let sources = (&self.sources, &source_changes);
        let package_changes = self.packages.sync(sources, fx);
        self.facades.follow_packages(&package_changes, fx);

        // Which revision each owner delivers.
        let replay_changes = self.replays.sync(plans, sources, fx);
        let replays = (&self.replays, &replay_changes);
        self.recorder.sync(replays, facade_changes.kinds, fx);
        self.approvals.sync(&self.facades, fx);
        self.approvals.follow_owners(|owner| replay_changes.observed.contains(owner), fx);
        self.inspections.sync(&self.clusters, &self.tenants, fx);
        self.sign_ins.sync(fx);
        self.trials.sync(&replay_changes.gone, fx);

        // The two ways to make units.
        let policy_changes =
            self.policies.sync(fleet!(self), &cluster_changes, &placement_changes, tenants, replays, fx);
        let upstream_changes = UpstreamChanges {
            clusters: &cluster_changes,
            tenants: &tenant_changes,
            placements: &placement_changes,
            sources: &source_changes,
            packages: &package_changes,
            replays: &replay_changes,
            facades: &facade_changes,
        };
        let assignment_changes =
            self.deliveries.sync(upstream!(self), upstream_changes, fx).merged(&policy_changes.assignments);
        if !fx.is_warm() && self.policies.has_loaded() {
            fx.begin_grace();
            self.policies.find_marks(fx);
        }

        // From here on, all owners are alike.
        let assignments = assignments!(self);
        request_decisions(&cluster_changes, &self.placements, |owner| assignments.gate(owner).is_some(), fx);
        let deletion_changes = self.deletions.sync((assignments, &assignment_changes), &cluster_changes, fx);
        self.publisher.sync(
            (assignments, &assignment_changes),
            &cluster_changes,
            (&self.deletions, &deletion_changes),
            fx,
        );

        // What flows back to the hub's API server.
        self.feedback.sync(fleet!(self), &cluster_changes, (&self.policies, &policy_changes), fx);
        let enrolment_changes = self.enrolments.sync(clusters, tenants, sources, fx);
        if has_other_specs
            || facade_changes.kinds
            || !tenant_changes.is_empty()
            || cluster_changes.bear_on_holdings()
        {
            self.packages.recheck_deletions(fx);
        }
        let reported_changes = ReportedChanges {
            clusters: &cluster_changes,
            sources: &source_changes,
            facades: &facade_changes,
            assignments: &assignment_changes,
            deletions: &deletion_changes,
            enrolments: &enrolment_changes,
        };
        self.reports.sync(report_inputs!(self), reported_changes, fx);
        let has_fleet_changed = !replay_changes.observed.is_empty()
            || !cluster_changes.observed.is_empty()
            || !tenant_changes.is_empty();
        self.notifiers.sync(notifier_inputs!(self), &source_changes, has_fleet_changed, fx);
    }

    fn start_writes(&mut self) {
        let now = self.fx.now();
        while let Some((key, due)) = self.fx.writes_mut().pop(now) {
            let Some(write) = self.write(&key, due).filter(|write| !write.steps.is_empty()) else { continue };
            let has_rollout = key.owner().is_some_and(|owner| assignments!(self).gate(&owner).is_some());
            if self.fx.writes_mut().start(&key, due, &write, has_rollout, now) {
                self.fx.act(Action::Write(key, write));
            }
        }
    }

    /// Asks the part that owns an object for the write that would bring the object up to date.
    fn write(&mut self, key: &WriteKey, due: Due) -> Option<Write> {
        let fx = &mut self.fx;
        let now = fx.wall();
        match key {
            WriteKey::Grant(name) => self.tenants.write(name, &self.clusters, now),
            WriteKey::Source(key) => self.sources.write(key, &self.tenants, now),
            WriteKey::Package(key) => {
                let named_by = || {
                    let facade = self.facades.offering(key).next().map(|name| format!("Facade {name}"));
                    facade.or_else(|| self.deliveries.user_of(key, upstream!(self)))
                };
                self.packages.write(key, named_by, &self.clusters, &self.tenants, now)
            }
            WriteKey::Facade(name) => self.facades.write(name, &self.packages, now),
            WriteKey::Crd(name) => self.facades.write_crd(name),
            WriteKey::Policy(name) | WriteKey::Binding(name) => {
                let remarks = &|policies: &Policies| self.feedback.remarks(name, policies);
                let inputs = StatusInputs { fleet: fleet!(self), remarks };
                match key {
                    WriteKey::Policy(_) => self.policies.write_policy(name, inputs, review!(self), fx),
                    _ => self.policies.write_binding(name, due, inputs, fx),
                }
            }
            WriteKey::Transform(name) => self.policies.transforms().write(name),
            WriteKey::Guard(namespace) => self.policies.write_guard(namespace),
            WriteKey::Delivery(id) => {
                let update = self.deliveries.next_update(id, due, upstream!(self), review!(self), fx)?;
                match id.instance_kind() {
                    Some(_) => self.facades.write_instance(id, update, fx),
                    None => self.deliveries.write(id, update),
                }
            }
            WriteKey::Approval(key) => self.approvals.write(key, |owner| standings!(self).history(owner), fx),
            WriteKey::Inspection(right, key) => self.inspections.write(*right, key, fx),
            WriteKey::SignIn(key) => self.sign_ins.write(key, fx),
            WriteKey::Revision(name) => self.recorder.write_secret(name, &self.replays, &self.facades),
            WriteKey::Notifier(key) => self.notifiers.write(key, notifier_inputs!(self), fx),
            WriteKey::Collector(name) => self.feedback.write_collector(name),
            WriteKey::Combined(name) => self.feedback.write_combined(name, fleet!(self), &self.policies, fx),
            WriteKey::Workload(object) => {
                let write = self.feedback.write_returned(object, fleet!(self), &self.policies, fx)?;
                self.policies.keep_watching(&object.kind);
                Some(write)
            }
            WriteKey::Enrolment(key) => self.enrolments.write(key, &self.clusters, &self.tenants, fx),
            WriteKey::Cluster(name) => self.reports.write_cluster(name, due, report_inputs!(self), fx),
            WriteKey::FleetReport => self.reports.write_fleet_report(report_inputs!(self), now),
        }
    }

    pub fn handle(&mut self, input: Input, now: Now) {
        let fx = &mut self.fx;
        fx.set_time(now);
        match input {
            Input::Control(kind, event) => self.observe(kind, event),
            Input::Followed(watch, event) => match watch {
                OptionalWatch::ManagedClusters => self.clusters.observe_managed_clusters(event, fx),
                OptionalWatch::Namespaces => self.tenants.observe_namespaces(event, fx),
                OptionalWatch::Configs(kind, namespace) => {
                    self.sources.observe_configs(kind, &namespace, event)
                }
                OptionalWatch::Crd(name) => self.facades.observe_crd(&name, event, fx),
                OptionalWatch::Instances(name) => self.facades.observe_instances(&name, event, fx),
                OptionalWatch::Revisions => self.recorder.observe(event, fx),
                OptionalWatch::ClusterApi => self.enrolments.observe(event, &self.clusters, fx),
            },
            Input::Workload(kind, watch, event) => self.policies.observe_workload(&kind, watch, event),
            Input::Body(BodyCache::Workload(kind, watch), object) => {
                self.policies.offer_body(&kind, watch, &object)
            }
            Input::Body(BodyCache::Configs(kind, _), object) => self.sources.offer_config(kind, &object),
            Input::Kinds(kinds) => {
                self.clusters.set_kinds(&kinds, fx);
                self.enrolments.set_kinds(&kinds, fx);
                self.policies.set_kinds(kinds);
            }
            Input::LookedUp(id, result, version) => self.deliveries.finish_lookup(&id, result, version, fx),
            Input::CaughtUp(CatchUpFor::Removals, result) => self.deletions.finish_round(result, now.instant),
            Input::CaughtUp(CatchUpFor::Instances, result) => {
                self.facades.finish_round(result.is_ok(), now.instant)
            }
            Input::MarksFound(kind) => self.policies.keep_watching(&kind),
            Input::StillInstalled => self.deletions.confirm_installation(fx),
            Input::Fetched(done) => match done.id.purpose {
                FetchPurpose::Source => self.sources.finish_fetch(done, fx),
                FetchPurpose::Package => self.packages.finish_fetch(done, now.instant),
                FetchPurpose::Replay => self.replays.finish_fetch(done, now.instant),
            },
            Input::RevisionSaved { id, may_succeed_later } => {
                self.recorder.finish_save(&id, may_succeed_later, now.instant)
            }
            Input::RevisionLoaded(id, result) => self.replays.finish_load(id, result, now.instant),
            Input::SupposedRevision(owner, number) => self.replays.force(owner, number),
            Input::Vouched(id, result) => self.approvals.finish_vouching(&id, result, fx),
            Input::Certified(job, result) => self.inspections.finish(job, result, &self.clusters, fx),
            Input::Measured(done) => self.trials.finish(done, fx),
            Input::Notified(sending, result) => self.notifiers.finish(sending, result, fx),
            Input::Rendered(done) => self.deliveries.finish_render(*done, now.instant),
            Input::Installed(key, result) => self.enrolments.finish_install(&key, result, fx),
            Input::Swept(job, result) => self.enrolments.finish_sweep(&job, result, fx),
            Input::Probed(finding) => self.reports.learn(finding, fx),
            Input::Written(key, result) => {
                fx.writes_mut().finish(&key, result.as_ref().err(), now.instant);
                match (&key, result) {
                    (WriteKey::Crd(name), result) => {
                        self.facades.finish_crd_write(name, result.as_ref().err(), fx)
                    }
                    (WriteKey::Delivery(id), Err(error)) => self.facades.fail_instance_write(id, &error, fx),
                    (_, result) => self.feedback.finish_write(&key, result, fleet!(self), &self.policies, fx),
                }
            }
            Input::Done(Done::Customized(revision, done)) => self.policies.finish_job(revision, done),
            Input::Done(Done::Combined(done)) => self.feedback.finish_job(done),
            Input::Connected(cluster, agent) => self.clusters.connect(&cluster, agent, fx),
            Input::Reported(cluster, report) => self.clusters.hear(&cluster, report, fx),
            Input::Disconnected(cluster) => self.clusters.disconnect(&cluster, fx),
        }
    }

    fn observe(&mut self, kind: ControlKind, event: WatchEvent) {
        let fx = &mut self.fx;
        match &event {
            WatchEvent::Listed { .. } => drop(self.unlisted.remove(&kind)),
            WatchEvent::Failed(error) if error.is_not_found() && kind.row().is_vital => {
                self.deletions.check_installation(fx)
            }
            _ => {}
        }
        self.reports.notice(kind, &event, fx);
        match kind {
            ControlKind::Clusters => self.clusters.observe(event, fx),
            ControlKind::PropertyConfigMaps => {
                self.clusters.observe_properties(ValuesKind::ConfigMap, event, fx)
            }
            ControlKind::PropertySecrets => self.clusters.observe_properties(ValuesKind::Secret, event, fx),
            ControlKind::Grants => self.tenants.observe_grants(event, fx),
            ControlKind::Sources => self.sources.observe(event),
            ControlKind::Packages => self.packages.observe(event),
            ControlKind::Facades => self.facades.observe(event, fx),
            ControlKind::Policies => self.policies.observe_policies(event, &self.clusters),
            ControlKind::Bindings => self.policies.observe_bindings(event, &self.clusters),
            ControlKind::Transforms => self.policies.observe_transforms(event, fx),
            ControlKind::Deliveries => self.deliveries.observe(event),
            ControlKind::Approvals => self.approvals.observe(event),
            ControlKind::Inspections => self.inspections.observe(Right::Objects, event),
            ControlKind::LogInspections => self.inspections.observe(Right::Logs, event),
            ControlKind::ChangeInspections => self.inspections.observe(Right::Changes, event),
            ControlKind::SignIns => self.sign_ins.observe(event),
            ControlKind::Notifiers => self.notifiers.observe(event),
            ControlKind::Collectors => self.feedback.observe_collectors(event, fx),
            ControlKind::Combined => self.feedback.observe_combined(event, fx),
            ControlKind::FleetReport => self.reports.observe_fleet_report(event, fx),
        }
    }

    /// The next job that may run. Call it after each `poll`, until there is none.
    pub fn next_job(&mut self) -> Option<Job> {
        let customize = self.policies.next_job().map(|(revision, job)| Job::Customize(revision, job));
        customize.or_else(|| self.feedback.next_job().map(Job::Combine))
    }

    /// When `poll` must be called again, if no input comes first.
    pub fn next_timer(&self) -> Option<Instant> {
        if !self.is_warm() {
            return None;
        }
        let timers = [
            self.fx.next_timer(),
            self.sources.next_timer(),
            self.packages.next_timer(),
            self.facades.next_timer(),
            self.deliveries.next_timer(&self.fx),
            self.deletions.next_timer(),
            self.enrolments.next_timer(),
            self.reports.next_timer(),
            self.trials.next_timer(),
            self.replays.next_timer(),
            self.recorder.next_timer(),
            self.notifiers.next_timer(),
        ];
        timers.into_iter().flatten().min()
    }

    /// Whether the caches are warm: the hub has loaded all policies, clusters and objects that it can read.
    pub fn is_warm(&self) -> bool {
        self.fx.is_warm()
    }

    pub fn view(&self) -> View<'_> {
        View {
            settings: &self.settings,
            upstream: upstream!(self),
            policies: &self.policies,
            deliveries: &self.deliveries,
            assignments: assignments!(self),
            inspections: &self.inspections,
            feedback: &self.feedback,
            reports: &self.reports,
            report_inputs: report_inputs!(self),
            fx: &self.fx,
        }
    }
}
