//! Each action says what it will do, does it, and is recorded under its user's name.

use spokesync_tests::eventually;

use super::{Console, REFUSED};
use crate::{
    approvals::ROLLOUT,
    gitops::{component, config_map, inline},
    history::expect_revision,
    scenario::{CONFIG_MAPS, Scenario},
};

impl Console {
    /// Follows the link to a plan, checks that it says `effect`, and agrees.
    #[track_caller]
    fn act(&self, link: &str, effect: &str) {
        self.browser.click("main a[href^='/action']", link);
        self.expect(".effects", effect);
        self.browser.click("main form button", "");
        self.expect("#done:target", "Done");
    }

    #[track_caller]
    fn expect_recorded(&self, deed: &str) {
        let user = self.browser.text(".account span");
        eventually(|| {
            let events = self.s.hub.kubectl("get events -A --field-selector reason=ConsoleAction");
            events.contains(&format!("{user} {deed}")).then_some(()).ok_or(events)
        });
    }
}

#[test]
fn a_rollout_is_approved_paused_resumed_retried_and_undone() {
    let c = Console::start(Scenario::with_flags, &[]);
    let (s, d) = (&c.s, &c.s.own("deliveries", "d"));
    let deliver = |object: &str| c.deliver("d", &component("c", &inline(&[object]), ""), ROLLOUT);
    let token = c.token("ada");
    c.allow("--serviceaccount=NS:ada", Some("SYSTEM"), "list,patch,approve,create", "deliveries,approvals");
    c.sign_in_with(&token);
    deliver(&config_map("a", "one"));
    c.expect("#waiting", "revision 1 needs an approval for step prod");
    c.check_screen("fleet-waiting");
    c.browser.click("#waiting a", "Review");
    c.expect("#rollout", "canary 1 of 1 updated");
    c.check_screen("rollout");
    let owner = c.browser.url();

    // A plan that is out of date does nothing.
    c.browser.click("#actions a", "Approve");
    c.expect("h1", "Approve revision 1 of Delivery d for the step prod?");
    c.check_screen("plan");
    deliver(&config_map("a", "two"));
    s.hub.expect(d, "status: {rollout: {awaiting: {revision: 2}}}");
    c.browser.click("main form button", "Approve");
    c.expect("#cause", "Nothing was done, as things have changed");
    s.west.expect_gone("configmaps/NS/a");
    c.browser.open(&owner);
    c.act("Approve", "The step's 1 cluster will get revision 2");
    s.west.expect_value("a", "two");
    assert_eq!(
        expect_revision(s, d, 2)[0]["approvals"][0]["approver"],
        c.fill("system:serviceaccount:NS:ada")
    );
    c.expect("#history", "Approved for prod by system:serviceaccount:NS:ada");

    c.act("Pause", "No further cluster will get a new revision");
    c.expect_recorded("paused the rollout");
    deliver(&config_map("a", "three"));
    s.settle();
    s.east.expect_value("a", "two");
    c.act("Resume rollout", "The rollout will go on");
    s.east.expect_value("a", "three");
    c.act("Approve", "will get revision 3");
    expect_revision(s, d, 3);

    c.browser.click("#history tr:last-child a", "Go to this");
    c.expect(".effects", "Only the clusters before the step prod will get revision 1 now");
    c.browser.click("main a", "Cancel");
    c.act("Undo", "Its 2 clusters will get revision 2 at once");
    s.both().iter().for_each(|site| drop(site.expect_value("a", "two")));
    c.expect("main", "An undo is in force");
    c.expect_recorded("went to revision 2");

    let hasty = ROLLOUT.replacen("{steps", "{progressDeadline: 1s, steps", 1);
    c.deliver("d", &component("c", &inline(&[REFUSED]), ""), &hasty);
    c.expect("h1", "Halted");
    c.check_screen("rollout-halted");
    let before = s.hub.get(d)["metadata"]["annotations"]["spokesync.io/reconcile-at"].take();
    c.act("Retry", "tried again on the 1 cluster where it has failed");
    assert_ne!(s.hub.get(d)["metadata"]["annotations"]["spokesync.io/reconcile-at"], before);
    c.expect_recorded("retried the rollout");
}

#[test]
fn deliveries_sources_and_clusters_are_reconciled_suspended_and_resumed() {
    let c = Console::start(Scenario::with_flags, &[]);
    let s = &c.s;
    let (repository, _web) = s.repository(&[("a.yaml", &config_map("a", "one"))]);
    c.deliver("d", &component("c", "{sourceRef: {name: git}, manifests: {}}", ""), "");
    c.expect("#matrix", "d Delivery Ready");
    for (page, object, effect) in [
        ("/owners/Delivery/SYSTEM/d", s.own("deliveries", "d"), "Its 2 clusters will keep what they have"),
        ("/sources", s.own("sources", "git"), "It will stay at its present revision"),
        ("/clusters/east", "workloadclusters/east".into(), "Its agent will write nothing"),
    ] {
        c.open(page);
        c.act("Suspend", effect);
        s.hub.expect(&object, "spec: {suspend: true}");
        c.expect("main", "Suspended");
        c.act("Resume", "since it was suspended");
        assert_ne!(s.hub.get(&object)["spec"]["suspend"], true);
    }
    for (page, value, effect) in [
        ("/owners/Delivery/SYSTEM/d", "two", "Its Sources will be fetched now"),
        ("/sources", "three", "If it has changed"),
    ] {
        repository.commit(&[("a.yaml", &config_map("a", value))]);
        c.open(page);
        c.act("Reconcile", effect);
        s.east.expect_value("a", value);
    }
    c.expect_recorded("asked for a fetch");
    assert_eq!(
        s.hub_process.wait_for_log("acting from the console")["user"],
        c.browser.text(".account span")
    );
}

#[test]
fn held_deletions_show_their_cause_and_the_whole_list_and_go_only_where_confirmed() {
    const OBJECTS: usize = 60;
    let c = Console::start(Scenario::with_flags, &["--deletion-brake=5"]);
    let s = &c.s;
    let object = |index| {
        format!("{{apiVersion: v1, kind: ConfigMap, metadata: {{name: c{index}, namespace: NS}}}}\n---\n")
    };
    s.hub.apply(&format!("---\n{}", String::from_iter((0..OBJECTS).map(object))));
    s.policy("p", "both", CONFIG_MAPS);
    s.expect_ready("p", OBJECTS);
    s.hub.delete("bindingpolicies/p");
    c.expect("#waiting", "120 objects on 2 clusters");
    c.browser.click("#waiting a", "Review");
    c.expect("tbody", "the policy or Binding p is no longer on the hub");
    c.check_screen("deletions");
    c.browser.click("tbody a[href='/deletions/east']", "60 objects");
    c.expect("tbody", "ConfigMap/NS/c9");
    assert_eq!(c.browser.text("tbody").matches("ConfigMap/").count(), OBJECTS);
    c.check_screen("removals");

    c.act("Confirm", "east will lose 60 objects");
    s.east.expect_gone("configmaps/NS/c9");
    c.expect_recorded("confirmed the deletion of 60 objects");
    c.expect("h1", "60 objects on 1 cluster");
    assert!(s.west.get("configmaps/NS/c9").is_object());
}
