use spokesync_api::{Reason, ValuesKind, names::EXPANDER_PREFIX};
use spokesync_proto::{PROTOCOL_VERSION, wire};
use spokesync_render::render::{Failure, Rendered};

use super::*;
use crate::{
    effects::RenderDone,
    model::{OptionalWatch, Report, UnitReport},
};

const SPEC: &str = "clusterSelectors: [{}], components: [{name: c, stages: [{manifests: {inline: x}}]}]";

impl Rig {
    fn with_agent() -> Self {
        let mut rig = Self::start(&[]);
        rig.feed(Input::Connected(
            "oslo".parse().unwrap(),
            AgentInfo { protocol_version: PROTOCOL_VERSION, ..AgentInfo::default() },
        ));
        rig.serve("v1.33.0", "ConfigMap");
        rig
    }

    fn serve(&mut self, version: &str, kind: &str) {
        let apis = vec![wire::Api { kind: kind.into(), ..wire::Api::default() }];
        let facts = wire::Facts { server_version: version.into(), apis, ..wire::Facts::default() };
        self.feed(Input::Reported(
            "oslo".parse().unwrap(),
            Report { facts: Some(facts.into()), ..Report::default() },
        ));
    }

    fn deliver(&mut self, name: &str, spec: &str) {
        self.put(
            ControlKind::Deliveries,
            &format!("{{metadata: {{namespace: system, name: {name}, generation: 1, finalizers: [spokesync.io/removal]}}, spec: {{{spec}}}}}"),
        );
    }

    /// Finishes the latest pending render with this result. Returns whether a render was pending.
    fn finish_render(&mut self, result: Result<Rendered, Failure>) -> bool {
        let Some(job) = self.renders.pop() else { return false };
        self.feed(Input::Rendered(RenderDone { delivery: job.delivery, id: job.id, result }.into()));
        true
    }

    fn units_set(&self) -> usize {
        self.desired
            .iter()
            .flat_map(DesiredState::values)
            .filter(|directive| directive.unit.is_some())
            .count()
    }

    fn reasons(&self) -> Vec<&str> {
        self.written("Delivery")
            .into_iter()
            .filter_map(|status| status["conditions"][0]["reason"].as_str())
            .collect()
    }
}

#[test]
fn another_version_or_other_kinds_on_a_cluster_render_again_and_the_same_do_not() {
    let mut rig = Rig::with_agent();
    rig.deliver("d", SPEC);
    assert!(rig.finish_render(Ok(Rendered::default())));
    for (version, kind, renders) in
        [("v1.33.0", "ConfigMap", false), ("v1.34.0", "ConfigMap", true), ("v1.34.0", "Job", true)]
    {
        rig.serve(version, kind);
        assert_eq!(rig.finish_render(Ok(Rendered::default())), renders, "{version} {kind}");
    }
}

#[test]
fn a_spec_that_cannot_be_read_keeps_what_runs() {
    let mut rig = Rig::with_agent();
    rig.deliver("d", SPEC);
    rig.finish_render(Ok(Rendered::default()));
    rig.deliver("d", "components: 7");
    rig.wait(1000);
    assert_eq!(
        Vec::from_iter(rig.desired.iter().flat_map(DesiredState::values)),
        [&Directive::hold(Reserved::default()).into()]
    );
    assert_eq!(rig.reasons(), ["InvalidSpec"]);
}

#[test]
fn in_a_rush_renders_go_out_in_batches_and_only_failures_are_written() {
    let mut rig = Rig::with_agent();
    for index in 0..40 {
        rig.deliver(&format!("d{index}"), SPEC);
    }
    rig.finish_render(Ok(Rendered::default()));
    rig.finish_render(Err(Failure {
        reason: Reason::RenderFailed,
        message: String::new(),
        is_transient: false,
    }));
    assert_eq!(rig.units_set(), 0);
    rig.wait(500);
    assert_eq!(rig.units_set(), 1);
    rig.wait(10_000);
    assert_eq!(rig.reasons(), ["RenderFailed"]);

    while rig.finish_render(Ok(Rendered::default())) {}
    rig.wait(500);
    assert_eq!(rig.units_set(), 39);
    rig.wait(2000);
    assert_eq!(rig.reasons(), ["RenderFailed"]);

    // The rush of renders is over. What the cluster confirms is written at once, and the rest when `DELIVERY_PATIENCE`
    // has passed.
    let mut units = rig.desired.iter().flatten();
    let (id, unit) = units.find_map(|(id, directive)| Some((id, directive.unit.as_ref()?))).unwrap();
    let report = UnitReport { digest: unit.digest(), applying: false, ..UnitReport::default() };
    let units = vec![(id.clone(), Some(report))];
    rig.feed(Input::Reported("oslo".parse().unwrap(), Report { units, ..Report::default() }));
    rig.wait(100);
    assert_eq!(rig.reasons(), ["RenderFailed", "Compliant"]);
    for milliseconds in [20_000, 0, 0] {
        rig.wait(milliseconds);
    }
    assert_eq!(rig.reasons().len(), 40);
}

#[test]
fn quick_renders_make_a_rush_too_for_as_long_as_they_keep_coming() {
    let mut rig = Rig::with_agent();
    let deliver = |rig: &mut Rig, index| {
        rig.deliver(&format!("d{index}"), SPEC);
        assert!(rig.finish_render(Ok(Rendered::default())));
        rig.units_set()
    };
    assert_eq!((0..40).fold(0, |_, index| deliver(&mut rig, index)), 32);
    rig.wait(1000);
    assert_eq!(deliver(&mut rig, 40), 41);
}

#[test]
fn a_confirmation_starts_no_render_for_which_the_removals_would_have_to_wait() {
    let mut rig = Rig::with_agent();
    rig.deliver("d", &SPEC.replace("manifests", "jinja"));
    assert!(rig.finish_render(Ok(Rendered::default())));
    for (key, renders) in [(spokesync_api::names::annotation::CONFIRM, false), ("region", true)] {
        let mut cluster: Value = yaml(CLUSTER);
        cluster["metadata"]["annotations"][key] = "a".into();
        rig.put(ControlKind::Clusters, &cluster.to_string());
        assert_eq!(rig.finish_render(Ok(Rendered::default())), renders, "{key}");
    }
}

#[test]
fn expanders_are_still_probed_after_the_last_delivery_has_gone() {
    let mut rig = Rig::start(&[]);
    let secrets = |rig: &mut Rig, events: Vec<WatchEvent>| {
        for event in events {
            rig.feed(Input::Followed(OptionalWatch::Configs(ValuesKind::Secret, "system".into()), event));
        }
    };
    rig.deliver("d", SPEC);
    secrets(&mut rig, Vec::from_iter(listing(&[])));
    rig.feed(Input::Control(
        ControlKind::Deliveries,
        WatchEvent::Deleted(raw(yaml("metadata: {namespace: system, name: d}"))),
    ));
    let secret = yaml(&format!("metadata: {{namespace: system, name: {EXPANDER_PREFIX}x}}"));
    secrets(&mut rig, vec![WatchEvent::Present(raw(secret))]);
    assert_eq!(rig.probed, 1);
}
