//! Who gets in, and what each may see and do.

use std::fs;

use reqwest::Method;
use serde_json::{Value, json};
use spokesync_tests::{Web, matches};

use super::Console;
use crate::{
    gitops::{component, config_map, inline},
    scenario::{CONFIG_MAPS, Scenario},
    servers::Gitea,
    tenants,
};

#[test]
fn nobody_gets_in_without_a_token_or_with_a_used_or_forged_link() {
    let c = Console::start(Scenario::hub_only, &[]);
    c.expect("#map", "No cluster has joined yet");
    let link = c.s.fleet.cli("console").unwrap();
    c.browser.click(".account button", "Sign out");
    c.expect("h1", "Sign in");
    c.open("/owners?q=a");
    c.expect("h1", "Sign in");
    c.check_screen("sign-in");
    c.browser.fill("input[name=token]", "wrong");
    c.browser.click("main button", "Sign in");
    c.expect("[role=alert]", "token");
    c.browser.fill("input[name=token]", &format!(" {} ", c.token("ada")));
    c.browser.click("main button", "Sign in");
    c.expect(".account", "system:serviceaccount:NS:ada");
    assert!(c.browser.url().ends_with("/owners?q=a"));
    assert_eq!(c.browser.script("return document.cookie"), "");

    // A token ends with its account, and so does the session.
    c.s.hub.kubectl("-n NS delete serviceaccount ada");
    c.expect("#banner", "Your session has ended");

    c.browser.sign_in(&link);
    c.browser.open(link.trim());
    c.browser.click("main button", "Continue");
    c.expect("[role=alert]", "This link has been used");

    c.allow("--user=mallory", Some("NS"), "create", "signins");
    for (spec, cause) in [
        (json!({"username": "ada", "groups": ["system:authenticated"]}), "spec.username must be"),
        (json!({"username": "mallory", "groups": ["system:masters"]}), "spec.groups must be"),
    ] {
        let metadata = json!({"name": "forged", "namespace": c.s.hub.namespace});
        let forged = json!({"apiVersion": "spokesync.io/v1alpha1", "kind": "SignIn", "metadata": metadata, "spec": spec});
        let refusal =
            c.s.hub.api.try_kubectl(&["create", "--as=mallory", "--filename=-"], &forged.to_string());
        assert!(refusal.unwrap_err().contains(cause));
    }

    let (status, description) = c.call(Method::GET, "/openapi.json", &[]);
    let paths = description["paths"].as_object().unwrap();
    assert!(status == 200 && paths.contains_key("/api/v1/overview"));
    for path in paths.keys().map(|path| path.replace("/api/v1", "").replace(['{', '}'], "")) {
        assert_eq!(c.call(Method::GET, &path, &[]).0, 401, "{path}");
        assert_eq!(c.call_as("wrong", Method::GET, &path).0, 401, "{path}");
    }
    let text = description.to_string();
    for reference in text.split("\"$ref\":\"#").skip(1).filter_map(|rest| rest.split('"').next()) {
        assert!(description.pointer(reference).is_some(), "{reference}");
    }
}

#[test]
fn gitea_signs_in_a_user_who_has_the_rights_that_rbac_gives() {
    let mut c = Console::start(Scenario::hub_only, &[]);
    let gitea = Gitea::start(&c.s);
    let client = json!({"name": "console", "confidential_client": true, "redirect_uris": [format!("{}/sign-in/callback", c.url)]});
    let client = gitea.call("user/applications/oauth2", Some(client)).unwrap();
    c.flags.extend([
        format!("--console-url={}", c.url),
        format!("--oidc-issuer=http://{}", gitea.address),
        format!("--oidc-client-id={}", client["client_id"].as_str().unwrap()),
        format!("--oidc-client-secret={}", client["client_secret"].as_str().unwrap()),
    ]);
    c.s.hub_process.stop();
    c.start_hub();
    c.s.policy("p", "both", CONFIG_MAPS);
    c.deliver("d", &component("c", &inline(&[&config_map("a", "one")]), ""), "");
    c.allow("--user=oidc:lab@example.com", Some("SYSTEM"), "list", "deliveries");

    c.browser.click(".account button", "Sign out");
    c.expect("h1", "Sign in");
    c.open("/sign-in/callback?state=a&code=b");
    c.expect("[role=alert]", "has not begun to sign in");
    c.open("/owners");
    c.browser.click("main a", "single sign-on");
    c.browser.fill("#user_name", "lab");
    c.browser.fill("#password", "lab-secret");
    c.browser.click("form button.primary", "Sign In");
    c.browser.click("#authorize-app", "");
    c.expect(".account", "oidc:lab@example.com");
    c.expect("tbody", "d Delivery");
    assert!(!c.browser.text("tbody").contains("BindingPolicy"));
}

#[test]
fn a_tenant_sees_and_counts_only_its_own() {
    let c = Console::start(tenants::start, &[]);
    let s = &c.s;
    let holding = |object: &str| component("c", &inline(&[object]), "");
    tenants::deliver(s, "mine", &holding(&config_map("map-mine", "one")), "");
    c.deliver("foreign", &holding("{apiVersion: v1, kind: Secret, metadata: {name: map-foreign}}"), "");
    s.source("foreign", "git: {url: 'http://127.0.0.1:1/foreign'}, insecure: true");
    s.policy("foreign", "both", CONFIG_MAPS);
    s.hub.kubectl("label wec east note=foreign");
    c.expect("h1", "2 clusters, 3 owners");
    c.expect("#problems", "Source foreign");
    c.expect("#matrix", "mine Delivery Ready");
    let token = c.token("tenant");
    c.allow("--serviceaccount=NS:tenant", Some("NS"), "list,patch,create", "deliveries,sources,inspections");
    c.sign_in_with(&token);
    c.expect("h1", "1 cluster, 1 owner");
    c.expect("#problems", "Nothing is wrong");
    c.check_screen("fleet-tenant");

    let mine = "owner=Delivery/NS/mine";
    let get = |path: &str| c.call_as(&token, Method::GET, path);
    assert!(matches(&get("/overview").1, "{clusters: {Ready: 1}, matrix: {total: 1}, labelKeys: []}"));
    for path in [
        "/overview?by=note",
        "/clusters",
        "/clusters/east",
        "/owners",
        "/owners/Delivery/NS/mine",
        "/sources",
        "/search?q=map",
        "/search?q=e&cluster=east",
        &format!("/clusters/east/tree?{mine}"),
        &format!("/diff?{mine}"),
        &format!("/action?action=suspend&{mine}"),
    ] {
        let (status, page) = get(path);
        let text = page.to_string();
        assert!(status == 200 && !text.contains("foreign") && !text.contains("west"), "{path}: {page}");
    }
    assert_eq!(get("/search?q=map").1["objects"]["items"][0]["name"], "map-mine");
    assert_eq!(get("/clusters?selector=note=foreign").1["clusters"]["total"], 0);
    let manifest =
        |object| get(&format!("/clusters/east/object?{mine}&namespace=NS&{object}")).1["manifest"].take();
    s.east.expect("secrets/NS/map-foreign", "{}");
    assert!(
        manifest("kind=ConfigMap&name=map-mine").is_string()
            && manifest("kind=Secret&name=map-foreign").is_null()
    );
    assert_eq!(get("/why?kind=Secret&namespace=NS&name=map-foreign").1["senders"], json!([]));
    for (path, status) in [
        ("/clusters/west", 404),
        ("/owners/Delivery/SYSTEM/foreign", 404),
        ("/clusters?owner=Binding/foreign", 404),
        ("/clusters/east/tree?owner=Delivery/SYSTEM/foreign", 404),
        ("/diff?owner=Delivery/SYSTEM/foreign", 404),
        ("/action?action=reconcile&source=SYSTEM/foreign", 404),
        ("/action?action=suspend&cluster=east", 403),
        ("/deletions", 403),
        ("/deletions/east", 403),
        (&format!("/clusters/east/logs?{mine}&namespace=NS&pod=a"), 403),
    ] {
        assert_eq!(get(path).0, status, "{path}");
    }
}

#[test]
fn neither_a_reader_nor_another_site_can_act() {
    let c = Console::start(Scenario::with_flags, &[]);
    let (s, d) = (&c.s, &c.s.own("deliveries", "d"));
    c.deliver("d", &component("c", &inline(&[&config_map("a", "one")]), ""), "");
    c.expect("#matrix", "d Delivery Ready");
    let plan = c.fill("/action?action=suspend&owner=Delivery/SYSTEM/d");
    c.open(&plan);
    let target = c.browser.script("return document.querySelector('main form').getAttribute('action')");
    let target = target.as_str().unwrap();

    // The administrator's browser sends its cookie to the console from another port of the same host too.
    let trap =
        format!("<!doctype html><form method=post action='{}{target}'><button>Win</button></form>", c.url);
    let folder = s.folder();
    fs::write(folder.join("trap.html"), trap).unwrap();
    let other_site = Web::start(&folder, None, None);
    c.browser.open(&format!("{}/trap.html", other_site.url));
    c.browser.click("button", "Win");
    c.expect("#cause", "does not come from one of the console's own pages");

    c.open("/");
    let inject = "const it = document.createElement('script'); it.text = 'window.ran = true'; document.body.append(it);";
    assert_eq!(c.browser.script(&format!("{inject} return window.ran")), Value::Null);
    assert!(json!(c.browser.errors()).to_string().contains("Content Security Policy"));

    let token = c.token("reader");
    c.allow("--serviceaccount=NS:reader", None, "list", "deliveries,workloadclusters");
    c.sign_in_with(&token);
    c.browser.click("#matrix a", "d");
    c.expect("#groups", "2 clusters Revision 1");
    assert_eq!(c.browser.text("a[href^='/action'], a[href*='/tree']"), "");
    c.open("/clusters/east/tree?owner=Delivery/SYSTEM/d");
    c.expect("#cause", "needs the right to create inspections");
    c.open(&plan);
    c.expect("#cause", "needs the right to patch deliveries");
    assert_eq!(c.call_as(&token, Method::POST, target).0, 403);
    assert_ne!(s.hub.get(d)["spec"]["suspend"], true);

    // A script needs the same two steps as a person.
    c.allow("--serviceaccount=NS:reader", Some("SYSTEM"), "patch", "deliveries");
    assert_eq!(c.call_as(&token, Method::POST, &plan).0, 409);
    assert_eq!(c.call_as(&token, Method::POST, target).0, 200);
    s.hub.expect(d, "spec: {suspend: true}");
}
