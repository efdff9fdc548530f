use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use spokesync_tests::{eventually, matches};

use super::{PASSWORD, deliver_shop, expect_printed, pods};
use crate::{
    gitops::{component, inline},
    scenario::{CONFIG_MAPS, Scenario},
};

/// The text without ages, which differ from one command to the next, and without the padding that depends on them.
fn ageless(table: &str) -> Vec<Vec<&str>> {
    let is_an_age =
        |word: &&str| word.starts_with(|c: char| c.is_ascii_digit()) && word.ends_with(['s', 'm']);
    table.lines().map(|line| line.split_whitespace().filter(|word| !is_an_age(word)).collect()).collect()
}

#[test]
fn get_prints_what_kubectl_prints_on_the_cluster() {
    let mut s = Scenario::start();
    deliver_shop(&s);
    s.restart_east_with("--access=read");
    s.east.define_widgets(false);
    s.east.object("NS.test/v1", "Widget", "w", "", "spec: {size: 1}");
    let many = (0..1200).map(
        |index| json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": format!("c{index}")}}),
    );
    let many = json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(many)}).to_string();
    s.east.api.try_kubectl(&["create", "-n", &s.east.namespace, "-f", "-"], &many).unwrap();
    for line in [
        "get pods -n NS",
        "get po -n NS -o wide -l app=web",
        "get Pod stranger -n NS --no-headers",
        "get pods -A --field-selector metadata.namespace=NS,metadata.name!=stranger",
        "get deploy,rs -n NS",
        "get all -n NS",
        "get deployments.v1.apps/web pod/stranger -n NS",
        "get widgets.NS.test -n NS",
        "get namespace NS",
        "get cm -n NS -o name",
    ] {
        let ours = s.say(&format!("{line} --cluster east")).ok();
        assert_eq!(ageless(&ours), ageless(&s.east.kubectl(line)), "{line}");
    }
    for line in ["get deployment web -n NS", "get pods -n NS"] {
        let mut theirs: Value = serde_json::from_str(&s.east.kubectl(&format!("{line} -o json"))).unwrap();
        if theirs["kind"] == "List" {
            theirs.as_object_mut().unwrap().remove("metadata");
        }
        assert_eq!(s.say(&format!("{line} -o json --cluster east")).json(), theirs, "{line}");
        let yaml = s.say(&format!("{line} -o yaml --cluster east")).ok();
        assert_eq!(serde_saphyr::from_str::<Value>(&yaml).unwrap(), theirs, "{line}");
    }
    let nothing = s.say("get jobs -n NS --cluster east -o json");
    assert!(
        nothing.code == 0 && nothing.json()["items"] == json!([]) && nothing.err.contains("Nothing found")
    );
    s.say("get pods/nobody -n NS --cluster east").fails_with("there is no Pod");
    s.say("get depoyments --cluster east").fails_with("did you mean deployments?");
    s.say("get pods -l a=(b --cluster east").fails_with("error: east:");
    s.say("get pods --cluster eest").fails_with("there is no cluster eest");
    s.east.kubectl("delete --raw /api/v1/namespaces/NS/configmaps");
}

#[test]
fn no_name_leads_to_another_path_of_the_api_server() {
    let mut s = Scenario::start();
    s.restart_east_with("--access=read");
    for line in
        ["get nodes ..", "get pods x%2Fproxy", "get pods x?watch=1", "get pods -n default/pods/x/proxy"]
    {
        let said = s.say(&format!("{line} --cluster east -o json"));
        assert!(said.code == 1 && !said.out.contains("metadata"), "{line}: {said:#?}");
    }
    s.say("get pods/x/proxy --cluster east").fails_with("TYPE/NAME");
    s.say("get nodes proxy/x --cluster east").fails_with("TYPE/NAME");
    s.say("logs pods/x/proxy --cluster east").fails_with("error: east:");
    let requests = s.east.kubectl("get --raw /metrics");
    assert!(requests.contains("apiserver_request_total") && !requests.contains(r#"subresource="proxy""#));
}

#[test]
fn each_ceiling_shows_what_it_says_and_none_shows_a_secrets_values() {
    let mut s = Scenario::start();
    deliver_shop(&s);
    // A client-side apply copies the values into an annotation.
    let theirs = s.east.fill("{apiVersion: v1, kind: Secret, metadata: {name: theirs, namespace: NS}, stringData: {key: their-own-value}}");
    s.east.api.try_kubectl(&["apply", "-f", "-"], &format!("---\n{theirs}")).unwrap();
    s.east.kubectl(&format!("-n NS annotate deployment web dsn=postgres://u:{PASSWORD}@db"));
    let expect_no_value = |s: &Scenario, secrets: usize| {
        for format in ["json", "yaml", "wide"] {
            let text = s.say(&format!("get secrets,deployments -n NS --cluster east -o {format}")).ok();
            for value in [PASSWORD, "their-own-value"] {
                assert!(!text.contains(value) && !text.contains(&BASE64_STANDARD.encode(value)), "{text}");
            }
        }
        let listed = s.say("get secrets -n NS --cluster east -o json").json();
        assert_eq!(listed["items"].as_array().unwrap().len(), secrets);
        assert!(matches(&listed["items"][0], "data: {password: (masked)}"), "{listed}");
    };
    let names = |s: &Scenario| s.say("get pods -n NS --cluster east -o name").ok().replace("pod/", "");

    assert_eq!(Vec::from_iter(names(&s).lines()), pods(&s.east));
    let [hidden, missing] =
        ["stranger", "strangeq"].map(|name| s.say(&format!("get pod {name} -n NS --cluster east")));
    hidden.fails_with("--access=managed");
    assert_eq!(hidden.err.replace("stranger", "strangeq"), missing.err);
    assert_eq!(s.say("get secrets --cluster east -o name -n kube-system").ok(), "");
    expect_no_value(&s, 1);

    s.restart_east_with("--access=read");
    assert!(names(&s).contains("stranger"));
    expect_no_value(&s, 2);

    s.restart_east_with("--access=off");
    for line in
        ["get pods", "events", "logs x", "tree delivery/d", "history delivery/d", "render delivery/d --live"]
    {
        s.say(&format!("{line} --cluster east")).fails_with("its agent has --access=off");
    }
}

#[test]
fn a_fan_out_says_where_each_object_is_and_names_the_clusters_that_did_not_answer() {
    let mut s = Scenario::start();
    s.hub.config_map("a", "one");
    s.policy("p", "both", CONFIG_MAPS);
    s.expect_ready("p", 1);
    let table = s.say("get cm -n NS --clusters=").ok();
    let mut rows = ageless(&table);
    rows.sort();
    assert_eq!(
        rows,
        [vec!["CLUSTER", "NAME", "DATA", "AGE"], vec!["east", "a", "1"], vec!["west", "a", "1"]]
    );
    let listed = s.say("get cm a -n NS --clusters side!=east -o json").json();
    assert!(matches(&listed, "items: [{metadata: {annotations: {spokesync.io/cluster: west}}}]"), "{listed}");
    s.say("get cm --clusters side=north").fails_with("no cluster in reach matches");
    s.say("get cm --clusters a=(").fails_with("cannot read --clusters");

    let follower = s.follow("get cm -n NS --clusters= -w -o yaml");
    expect_printed(&follower, "key: one");
    s.hub.config_map("a", "two");
    eventually(|| (follower.log().matches("key: two").count() == 2).then_some(()).ok_or(follower.log()));

    s.agents[1].stop();
    expect_printed(&follower, "did not answer");
    s.fleet.expect_connected("west", false);
    let partial = s.say("get cm -n NS --clusters= -o name");
    partial.fails_with("1 of 2 clusters did not answer (it is not connected): west");
    assert_eq!(partial.out, "east configmap/a\n");
}

#[test]
fn events_are_those_of_what_was_delivered_and_harmless_to_a_terminal() {
    let s = Scenario::start();
    deliver_shop(&s);
    let pod = &pods(&s.east)[0];
    let event = |name: &str, pod: &str, message: &str| {
        let rest = format!(
            "involvedObject: {{apiVersion: v1, kind: Pod, name: {pod}, namespace: NS}}, type: Warning, reason: BackOff, count: 3, message: {}",
            json!(message)
        );
        s.east.object("v1", "Event", name, "", &rest);
    };
    event("ours", pod, &format!("wrong {PASSWORD}\x1b]0;title\x07\u{202e}"));
    event("theirs", "stranger", "not for the hub");
    let all = s.say("events -n NS --cluster east").ok();
    assert!(
        all.starts_with("LAST SEEN") && all.contains("ScalingReplicaSet") && !all.contains("stranger"),
        "{all}"
    );
    for flags in [&format!("--for pod/{pod}"), "--types warning --for po/nobody", "--types Warning"] {
        let rows = s.say(&format!("events -n NS --cluster east --no-headers {flags}")).ok();
        let ours = Vec::from_iter(rows.lines().filter(|row| row.contains("BackOff")));
        assert_eq!(ours.len(), usize::from(!flags.contains("nobody")), "{rows}");
        assert!(ours.iter().all(|row| row.ends_with(r"wrong (masked)\u{1b}]0;title\u{7}\u{202e}")), "{rows}");
        assert!(!rows.contains("ScalingReplicaSet"), "{rows}");
    }
    for format in ["json", "yaml"] {
        let text = s.say(&format!("events -n NS --cluster east -o {format}")).ok();
        assert!(text.contains("title") && !text.contains(['\x1b', '\x07', '\u{202e}']), "{text}");
    }
    let follower = s.follow("events -n NS --cluster east -f");
    expect_printed(&follower, "BackOff");
    event("later", pod, "one more");
    expect_printed(&follower, "one more");
}

#[test]
fn a_value_that_a_render_has_from_a_secret_is_not_shown_in_another_kind() {
    let s = Scenario::start();
    s.secret("values", json!({"word": "short"}));
    let get = format!(
        "{{name: it, get: {{from: Hub, apiVersion: v1, kind: Secret, namespace: {}, name: values, fields: {{word: data.word}}}}}}",
        s.fleet.namespace
    );
    let plain = crate::gitops::config_map("plain", "one");
    let stages = [get, crate::gitops::showing("copy", "outputs.it.word"), inline(&[&plain])];
    s.delivery("d", &component("c", &stages.join(","), ""), "");
    s.expect_compliant("d");
    let value = s.east.get("configmaps/NS/copy")["data"]["key"].take();
    for line in ["get cm -n NS -o json", "render delivery/d --live -o json"] {
        let text = s.say(&format!("{line} --cluster east")).ok();
        assert!(
            text.contains("copy") && text.contains("\"one\"") && !text.contains(value.as_str().unwrap()),
            "{text}"
        );
    }
}
