//! The web console, in a real browser. With `SCREENSHOTS` set to a folder, each screen's pictures are left there.

mod access;
mod actions;
mod screens;

use std::{env, path::Path};

use reqwest::{Method, redirect};
use serde_json::{Value, json};
use spokesync_tests::{Browser, block_on, eventually, free_address};

use crate::scenario::Scenario;

/// An object that only a cluster's API server finds fault with.
const REFUSED: &str = "{apiVersion: v1, kind: ConfigMap, metadata: {name: bad}, data: {'no key': x}}";

struct Console {
    /// It comes first, so that it ends before the scenario does.
    browser: Browser,
    s: Scenario,
    url: String,
    /// Those that the hub was started with.
    flags: Vec<String>,
}

impl Console {
    /// `start` makes the scenario, with the hub's flags. The lab's administrator is then signed in.
    fn start(start: impl FnOnce(&[&str]) -> Scenario, more_flags: &[&str]) -> Self {
        let address = free_address();
        let mut flags = vec![format!("--console-listen={address}")];
        flags.extend(more_flags.iter().map(|&flag| flag.into()));
        let s = start(&Vec::from_iter(flags.iter().map(String::as_str)));
        let browser = Browser::start(s.fleet.lab);
        browser.sign_in(&s.fleet.cli("console").unwrap());
        Self { browser, s, url: format!("http://{address}"), flags }
    }

    fn start_hub(&mut self) {
        self.s.hub_process = self.s.fleet.start_hub(&Vec::from_iter(self.flags.iter().map(String::as_str)));
    }

    /// `SYSTEM` stands for the hub's namespace, and `NS` for the workloads'.
    fn fill(&self, text: &str) -> String {
        self.s.hub.fill(&text.replace("SYSTEM", &self.s.fleet.namespace))
    }

    /// To both clusters.
    fn deliver(&self, name: &str, components: &str, more: &str) {
        let spec = format!("spec: {{clusterSelectors: [{{}}], components: [{components}], {more}}}");
        self.s.put("spokesync.io/v1alpha1", "Delivery", name, &spec);
    }

    fn open(&self, path: &str) {
        self.browser.open(&format!("{}{}", self.url, self.fill(path)));
    }

    #[track_caller]
    fn expect(&self, selector: &str, words: &str) {
        self.browser.expect(selector, &self.fill(words));
    }

    /// The status and the JSON that the API answers with.
    fn call(&self, method: Method, path: &str, headers: &[(&str, &str)]) -> (u16, Value) {
        let client = reqwest::Client::builder().redirect(redirect::Policy::none()).build().unwrap();
        let request = client.request(method, format!("{}/api/v1{}", self.url, self.fill(path)));
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let response = block_on(request.send()).unwrap();
        let status = response.status().as_u16();
        (status, serde_json::from_slice(&block_on(response.bytes()).unwrap()).unwrap())
    }

    fn call_as(&self, token: &str, method: Method, path: &str) -> (u16, Value) {
        self.call(method, path, &[("authorization", &format!("Bearer {token}"))])
    }

    /// Gives `subject`, a flag such as `--user=ada`, rights in `NS` or else everywhere. Returns when they are in force.
    fn allow(&self, subject: &str, namespace: Option<&str>, verbs: &str, resources: &str) {
        let name = format!("NS-{}-{}", verbs.replace(',', "-"), resources.replace(',', "-"));
        let (scope, at) = namespace.map_or(("cluster", String::new()), |it| ("", format!("-n {it}")));
        let kubectl = |line: String| self.s.hub.kubectl(self.fill(&line).trim());
        kubectl(format!("create {scope}role {name} --verb={verbs} --resource={resources} {at}"));
        kubectl(format!("create {scope}rolebinding {name} --{scope}role={name} {subject} {at}"));
        let user = subject.replace("--user=", "").replace("--serviceaccount=", "system:serviceaccount:");
        let [verb, resource] = [verbs, resources].map(|list| list.split(',').next().unwrap());
        let line = self.fill(&format!("auth can-i {verb} {resource} --as {user} {at}"));
        eventually(|| self.s.hub.api.try_kubectl(&Vec::from_iter(line.split_whitespace()), ""));
    }

    /// The token of a new ServiceAccount in `NS`.
    fn token(&self, name: &str) -> String {
        self.s.hub.kubectl(&format!("-n NS create serviceaccount {name}"));
        self.s.hub.kubectl(&format!("-n NS create token {name}")).trim().into()
    }

    fn sign_in_with(&self, token: &str) {
        self.browser.click(".account button", "Sign out");
        self.browser.fill("input[name=token]", token);
        self.browser.click("main button", "Sign in");
        self.expect("h1", "Fleet");
    }

    /// Checks what holds for every screen, on the open page.
    #[track_caller]
    fn check_screen(&self, name: &str) {
        let faults = "
            const page = document.documentElement, all = (selector) => [...document.querySelectorAll(selector)];
            const isNamed = (it) => it.labels?.length || it.getAttribute('aria-label') || it.textContent.trim();
            return [
              ...(page.scrollWidth > page.clientWidth ? ['it scrolls sideways'] : []),
              ...all('main img, main script').map(it => it.outerHTML),
              ...(all('h1').length == 1 ? [] : ['it has not one heading']),
              ...all('a[href], button, input:not([type=hidden]), select').filter(it => !isNamed(it)).map(it => it.outerHTML),
              ...performance.getEntriesByType('resource').map(it => it.name).filter(it => !it.startsWith(location.origin)),
            ];";
        for (form, size, scheme) in [("phone", (390, 844), "dark"), ("desk", (1280, 900), "light")] {
            self.browser.emulate(size, scheme);
            if let Some(folder) = env::var_os("SCREENSHOTS") {
                self.browser.screenshot(&Path::new(&folder).join(format!("{name}-{form}.png")));
            }
            assert_eq!(self.browser.script(faults), json!([]), "{name} on a {form}");
        }
        assert_eq!(self.browser.errors(), Vec::<Value>::new(), "{name}");
    }
}
