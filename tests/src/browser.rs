//! A headless Chromium, driven over WebDriver. It can reach loopback only.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use reqwest::Method;
use serde_json::{Value, json};

use crate::{Daemon, Lab, block_on, eventually, free_address, isolated, kubernetes_path, search_path};

/// The key under which WebDriver names an element.
const ELEMENT: &str = "element-6066-11e4-a52e-4f735466cecf";

pub struct Browser {
    session: String,
    _driver: Daemon,
}

impl Browser {
    pub const TAB: &str = "\u{e004}";
    pub const ENTER: &str = "\u{e007}";

    pub fn start(lab: &Lab) -> Self {
        let address = free_address();
        let home: PathBuf = tempfile::tempdir_in(lab.folder()).unwrap().keep();
        let mut command = isolated(&kubernetes_path("chromedriver"));
        command
            .arg(format!("--port={}", address.port()))
            .env("PATH", search_path())
            .env("HOME", &home)
            .env("TMPDIR", &home);
        let mut browser =
            Self { session: format!("http://{address}"), _driver: lab.spawn("chromedriver", command) };
        eventually(|| browser.call(Method::GET, "status", Value::Null));

        let mut flags = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--disable-dev-shm-usage",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            "--hide-scrollbars",
        ];
        // Chromium's sandbox refuses to run as root.
        if fs::metadata(&home).unwrap().uid() == 0 {
            flags.push("--no-sandbox");
        }
        let options = json!({"goog:chromeOptions": {"args": flags}, "goog:loggingPrefs": {"browser": "ALL"}});
        let session = browser.post("session", json!({"capabilities": {"alwaysMatch": options}}));
        browser.session += &format!("/session/{}", session["sessionId"].as_str().unwrap());
        browser.emulate((1280, 900), "light");
        browser
    }

    fn call(&self, method: Method, path: &str, body: Value) -> Result<Value, String> {
        let url = format!("{}/{path}", self.session);
        let mut request = reqwest::Client::new().request(method, url.trim_end_matches('/'));
        if !body.is_null() {
            request = request.header("content-type", "application/json").body(body.to_string());
        }
        let answer =
            block_on(async { request.send().await?.bytes().await }).map_err(|error| error.to_string())?;
        let value =
            serde_json::from_slice::<Value>(&answer).map_err(|error| error.to_string())?["value"].take();
        if value["error"].is_string() { Err(format!("{path}: {}", value["message"])) } else { Ok(value) }
    }

    #[track_caller]
    fn post(&self, path: &str, body: Value) -> Value {
        self.call(Method::POST, path, body).unwrap()
    }

    /// `scheme` is `light` or `dark`.
    pub fn emulate(&self, (width, height): (u32, u32), scheme: &str) {
        let metrics = json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.post(
            "goog/cdp/execute",
            json!({"cmd": "Emulation.setDeviceMetricsOverride", "params": metrics}),
        );
        let features = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
        self.post("goog/cdp/execute", json!({"cmd": "Emulation.setEmulatedMedia", "params": features}));
    }

    #[track_caller]
    pub fn open(&self, url: &str) {
        self.post("url", json!({"url": url}));
    }

    pub fn url(&self) -> String {
        self.call(Method::GET, "url", Value::Null).unwrap().as_str().unwrap().into()
    }

    fn try_script(&self, script: &str, arguments: &[&str]) -> Result<Value, String> {
        self.call(Method::POST, "execute/sync", json!({"script": script, "args": arguments}))
    }

    /// Runs the body of a function in the page.
    #[track_caller]
    pub fn script(&self, script: &str) -> Value {
        self.try_script(script, &[]).unwrap()
    }

    /// The visible text of all that the CSS selector matches, with single spaces.
    pub fn text(&self, selector: &str) -> String {
        let script = "return [...document.querySelectorAll(arguments[0])].map(it => it.innerText).join(' ')";
        let text = self.try_script(script, &[selector]).unwrap_or_default();
        Vec::from_iter(text.as_str().unwrap_or_default().split_whitespace()).join(" ")
    }

    /// Waits until that text has `words`. The page is not loaded again.
    #[track_caller]
    pub fn expect(&self, selector: &str, words: &str) {
        eventually(|| {
            let is_there = self.text(selector).contains(words);
            is_there.then_some(()).ok_or_else(|| {
                format!("{selector} should say {words:?} at {}: {}", self.url(), self.text("body"))
            })
        });
    }

    /// Runs `script` with the selector and the words, until it returns something other than null.
    #[track_caller]
    fn find(&self, script: &str, selector: &str, words: &str) -> Value {
        eventually(|| {
            Some(self.try_script(script, &[selector, words])?).filter(|it| !it.is_null()).ok_or_else(|| {
                format!("no {selector} with {words:?} shows at {}: {}", self.url(), self.text("body"))
            })
        })
    }

    /// Clicks the first element that matches and has `words` in its text, once a pointer can reach it.
    /// It does not wait for the next page, so go on with something that only that page has.
    #[track_caller]
    pub fn click(&self, selector: &str, words: &str) {
        // WebDriver's own click aims first and presses later, so it misses when a live page moves in between.
        let script = "
            const it = [...document.querySelectorAll(arguments[0])].find(it => it.textContent.includes(arguments[1]));
            it?.scrollIntoView({block: 'center', inline: 'center'});
            const box = it?.getClientRects()[0];
            const isInReach = box && it.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2));
            if (!isInReach || it.disabled) return null;
            it.click();
            return true;";
        self.find(script, selector, words);
    }

    #[track_caller]
    pub fn fill(&self, selector: &str, text: &str) {
        let element = self.find("return document.querySelector(arguments[0])", selector, "");
        let id = element[ELEMENT].as_str().unwrap();
        self.post(&format!("element/{id}/clear"), json!({}));
        self.post(&format!("element/{id}/value"), json!({"text": text}));
    }

    /// Presses keys, wherever the focus is.
    pub fn press(&self, keys: &str) {
        let strokes =
            keys.chars().flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key})));
        self.post(
            "actions",
            json!({"actions": [{"type": "key", "id": "keys", "actions": Vec::from_iter(strokes)}]}),
        );
    }

    /// The scripts that have failed, and what the content policy has blocked, since the last call.
    pub fn errors(&self) -> Vec<Value> {
        let log = self.post("se/log", json!({"type": "browser"}));
        let is_an_error = |entry: &&Value| entry["level"] == "SEVERE" && entry["source"] != "network";
        log.as_array().unwrap().iter().filter(is_an_error).cloned().collect()
    }

    pub fn screenshot(&self, file: &Path) {
        let png = self.call(Method::GET, "screenshot", Value::Null).unwrap();
        fs::write(file, BASE64_STANDARD.decode(png.as_str().unwrap()).unwrap()).unwrap();
    }

    /// Uses a link that `spokesync console` has printed.
    #[track_caller]
    pub fn sign_in(&self, link: &str) {
        self.open(link.trim());
        self.click("main button", "Continue");
        self.expect("h1", "Fleet");
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // This ends Chromium, which would outlive its driver.
        let _ = self.call(Method::DELETE, "", Value::Null);
    }
}
