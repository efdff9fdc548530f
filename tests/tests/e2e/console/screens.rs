//! What the screens show.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::json;
use spokesync_tests::{Browser, eventually, free_address};

use super::{Console, REFUSED};
use crate::{
    facades::{facade, package},
    gitops::{component, config_map, inline, showing},
    looking::{PASSWORD, deliver_shop, serve_logs},
    scenario::{CONFIG_MAPS, Scenario},
};

const HOSTILE: &str = "<img src=x onerror=alert(1)><script>alert(2)</script>";

#[test]
fn the_fleet_says_each_problem_once_and_follows_changes_by_itself() {
    let mut c = Console::start(Scenario::with_flags, &[]);
    c.expect("#problems", "Nothing is wrong");
    c.expect("#matrix", "Apply one to the hub");
    c.check_screen("fleet-empty");

    c.s.hub.config_map("a", "one");
    c.s.policy("p", "both", CONFIG_MAPS);
    c.deliver("broken", &component("c", &inline(&[REFUSED]), ""), "");
    c.expect("#problems", "broken on east, west");
    c.expect("#matrix", "p BindingPolicy Ready 1 1");
    c.expect("#problems h2", "What is wrong 1");
    c.check_screen("fleet");

    c.s.hub.delete(&c.s.own("deliveries", "broken"));
    c.expect("#problems", "Nothing is wrong");
    c.s.agents[1].stop();
    c.expect("h1 + .tabs", "Away 1 Ready 1");
    c.browser.click("h1 + .tabs a", "Away");
    c.expect("tbody", "Last seen less than a minute ago");
    assert!(c.browser.url().ends_with("/clusters?state=Away") && !c.browser.text("tbody").contains("east"));
    c.browser.click("tbody a", "west");
    c.expect("h1", "west Away");
    assert!(!c.browser.text("main .state").contains("Ready"), "{}", c.browser.text("main"));
    c.check_screen("cluster-away");
    c.browser.click("tbody a", "Tree");
    c.expect(".notice", "west cannot answer");

    c.open("/clusters");
    c.check_screen("clusters");
    c.browser.fill("input[name=selector]", &format!("side=east{}", Browser::ENTER));
    c.expect("h1 + .tabs", "All 1 Ready 1");
    c.open("/clusters?selector=a%20b%20c");
    c.expect("#cause", "The selector is not valid");
    c.check_screen("refusal");
    c.open("/owners");
    c.expect("tbody", "p BindingPolicy");
    c.check_screen("owners");
}

#[test]
fn a_cluster_shows_its_tree_events_manifests_and_logs_without_secrets_or_markup() {
    let c = Console::start(Scenario::with_flags, &[]);
    let _logs = serve_logs(&c.s);
    deliver_shop(&c.s);
    c.open("/clusters/east");
    c.expect(".facts", "Kubernetes v1.");
    c.expect("tbody", "d Delivery in SYSTEM");
    c.check_screen("cluster");
    c.browser.click("tbody a", "Tree");
    c.expect("tbody", "ReplicaSet web-");
    assert!(!c.browser.text("main").contains("stranger"));
    c.check_screen("tree");
    let tree = c.browser.url();

    c.browser.click("tbody a", "Logs");
    c.expect(".log", "login with");
    assert!(!c.browser.text("main").contains(PASSWORD));
    c.check_screen("logs");

    c.browser.open(&tree);
    c.browser.click("tbody a", "Secret db");
    c.expect("#manifest", "password:");
    let page = c.browser.text("main");
    assert!(!page.contains(PASSWORD) && !page.contains(&BASE64_STANDARD.encode(PASSWORD)), "{page}");

    c.browser.open(&tree);
    c.browser.click("tbody a", "Deployment web");
    let uid = c.s.east.get("deployments/NS/web")["metadata"]["uid"].take();
    let about =
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "namespace": "NS", "name": "web", "uid": uid});
    let event = format!("involvedObject: {about}, type: Warning, reason: Odd, message: '{HOSTILE}'");
    c.s.east.object("v1", "Event", "odd", "", &event);
    c.s.east.patch("deployments/NS/web", &format!("metadata: {{annotations: {{note: '</pre>{HOSTILE}'}}}}"));
    c.expect("#events", HOSTILE);
    c.expect("#manifest", HOSTILE);
    c.check_screen("object");

    c.open("/clusters/east/object?kind=Pod&namespace=NS&name=stranger");
    c.expect("main", "Why is it not there?");
    assert_eq!(c.browser.text("#manifest"), "");
}

#[test]
fn an_owner_shows_its_history_and_how_revisions_clusters_and_live_objects_differ() {
    let c = Console::start(Scenario::with_flags, &[]);
    let (repository, _web) = c.s.repository(&[("a.yaml", &config_map("a", "one"))]);
    let components = [
        component("git", "{sourceRef: {name: git}, manifests: {}}", ""),
        component("own", &showing("b", "cluster.labels.side"), ""),
    ];
    c.deliver("d", &components.join(","), "");
    c.s.expect_compliant("d");
    repository.write(&[("a.yaml", &config_map("a", "two"))]);
    repository.git("commit --all --message <script>alert(1)</script>");
    c.s.reconcile("sources", "git");
    c.open("/owners/Delivery/SYSTEM/d");
    c.expect("#groups", "2 clusters Revision 2");
    c.expect("#groups", "in 2 variants");
    c.expect("#history", "<script>alert(1)</script>");
    c.check_screen("owner");
    let owner = c.browser.url();

    c.browser.click("#history a", "Changes");
    c.expect("del", "key: one");
    c.expect("ins", "key: two");
    c.check_screen("diff");
    c.browser.open(&owner);
    c.browser.fill("input[name=base]", "east");
    c.browser.press(&format!("{}west{}", Browser::TAB, Browser::ENTER));
    c.expect("h1", "How west differs from east");
    c.expect("del", "key: east");
    c.expect("ins", "key: west");
    c.s.hub.patch("workloadclusters/west", "spec: {suspend: true}");
    c.browser.open(&owner);
    c.browser.click("#compare button", "Compare with live");
    c.expect("h1", "against what is live");
    // The agent repairs the drift until it has heard of the suspension.
    eventually(|| {
        c.s.west.patch("configmaps/NS/a", "data: {key: drifted}");
        c.browser.open(&c.browser.url());
        c.browser.text("del").contains("key: drifted").then_some(()).ok_or(c.browser.text("main"))
    });
    assert_eq!(c.browser.text("h2"), "On west");

    package(&c.s, 1, "component.namespace");
    facade(&c.s, "simpleSchema: {}, delivery: {clusterSelectors: [{}]}");
    c.s.source("lost", &format!("git: {{url: 'http://{}/none'}}, insecure: true", free_address()));
    c.s.hub.expect_reason("facades/widgets.NS.test", "Served", "");
    c.s.hub.object("NS.test/v1", "Widget", "w", "", "");
    c.open("/sources");
    c.expect("tbody tr:first-child", "FetchFailed");
    c.expect("tbody", "Facade widgets.NS.test");
    c.check_screen("sources");
    c.open("/sources?kind=Facade");
    c.browser.click("tbody a[href^='/owners']", "w");
    c.expect(".crumbs", "Widget in NS");
}

#[test]
fn clusters_that_are_suspended_or_cannot_render_are_shown_with_the_revision_that_they_run() {
    let mut c = Console::start(Scenario::with_flags, &[]);
    let deliver = |c: &Console, value: &str| c.deliver("d", &component("c", &showing("a", value), ""), "");
    let d = &c.s.own("deliveries", "d");
    deliver(&c, "'one'");
    c.open("/clusters/west");
    c.expect("tbody", "Ready Revision 1");
    c.s.hub.patch("workloadclusters/west", "spec: {suspend: true}");
    c.expect("h1", "Suspended");
    deliver(&c, "'two'");
    let split = "status: {history: [{number: 2, clusterNames: [east]}, {number: 1, clusterNames: [west]}]}";
    c.s.hub.expect(d, split);
    c.s.restart_agent(1);
    c.open("/owners/Delivery/SYSTEM/d");
    c.expect("#groups", "Revision 2 Ready east");
    c.expect("#groups", "Revision 1 Suspended west");
    c.s.west.expect_value("a", "one");
    c.s.hub.patch("workloadclusters/west", "spec: {suspend: false}");
    c.expect("#groups", "2 clusters Revision 2");

    c.s.hub.kubectl("label wec east only=three");
    deliver(&c, "cluster.labels.only");
    c.expect("#groups", "Revision 2 Failed");
    c.expect("#groups", "Revision 3 Ready");
    let owner = c.browser.url();
    c.browser.click("#groups a", "How it differs");
    c.expect(".diff", "key: three");
    c.browser.open(&owner);
    c.browser.click("#history a", "Changes");
    c.expect("ins", "key: three");
    c.expect(".notice", "west is left out: cannot render revision 3");

    c.s.policy("typo", "both", "{resources: [configmaps], namespaces: [nowhere]}");
    c.open("/");
    c.expect("#problems", "it selects no object");
    c.expect("#matrix", "typo BindingPolicy No objects");
}

#[test]
fn search_works_by_keyboard_and_says_why_an_object_is_not_on_a_cluster() {
    let c = Console::start(Scenario::with_flags, &[]);
    c.s.hub.config_map("settings", "one");
    c.s.hub.kubectl("-n NS create serviceaccount robot");
    c.s.policy("p", "east", CONFIG_MAPS);
    c.deliver("set", &component("c", &inline(&[&config_map("set-by-delivery", "one")]), ""), "");
    c.s.expect_ready("p", 1);
    c.expect("#matrix", "set Delivery Ready");

    c.browser.press(&format!("{}{}", Browser::TAB, Browser::ENTER));
    assert_eq!(c.browser.script("return document.activeElement.id"), "content");
    c.browser.press(&format!("/set{}", Browser::ENTER));
    c.expect("#owners", "set Delivery in SYSTEM");
    c.expect("#objects", "ConfigMap set-by-delivery NS set");
    c.check_screen("search");
    c.browser.click(&c.fill("#objects a[href*=NS]"), "settings");
    c.expect("h1", "is delivered");
    c.browser.fill("input[name=cluster]", &format!("west{}", Browser::ENTER));
    c.expect("h1", "does not go to west");
    c.expect("#senders", "side");
    c.check_screen("why");

    c.open("/search?q=sa/NS/robot");
    c.browser.click("#objects a", "robot");
    c.expect("h1", "goes to no cluster");
    c.expect("#misses", "resources");
    c.open("/search?q=side%3Dwest");
    c.expect("#clusters tbody", "west Ready");
    c.open("/search");
    c.browser.fill("main input[name=q]", &format!("\">{HOSTILE}{}", Browser::ENTER));
    c.expect("#nothing", "No cluster or owner has that name");
    c.check_screen("search-empty");
}

#[test]
fn an_open_page_says_when_the_hub_is_lost_and_goes_on_after_a_restart_and_through_a_standby() {
    let mut c = Console::start(Scenario::with_flags, &[]);
    c.browser.fill("input[name=owner]", "half typed");
    c.s.hub_process.stop();
    c.expect("#banner", "The connection to the hub is lost. What you see is from");
    c.check_screen("lost");
    c.start_hub();
    c.s.policy("p", "both", CONFIG_MAPS);
    c.expect("#matrix", "p BindingPolicy");
    assert_eq!(c.browser.text("#banner"), "");
    assert_eq!(c.browser.script("return document.activeElement.value"), "half typed");

    let other = free_address();
    let standby = c.s.fleet.start_replica(free_address(), &[&format!("--console-listen={other}")]);
    standby.wait_for_log("standing by");
    c.browser.open(&format!("http://{other}/"));
    c.expect("#matrix", "p BindingPolicy");
    c.s.hub_process.stop();
    c.s.policy("q", "both", CONFIG_MAPS);
    c.expect("#matrix", "q BindingPolicy");
}
