//! What a lab's etcd holds, through its JSON gateway.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::{block_on, eventually};

/// Keys, which begin with the name of their API server, and their values.
#[derive(Default)]
pub struct Contents(pub Vec<(String, Vec<u8>)>);

fn call(url: &str, verb: &str, request: &Value) -> Value {
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    let post = || async {
        let answer = client.post(format!("{url}/v3/kv/{verb}")).body(request.to_string()).send().await?;
        answer.error_for_status()?.bytes().await
    };
    serde_json::from_slice(&eventually(|| block_on(post()).map_err(|error| error.to_string()))).unwrap()
}

impl Contents {
    pub fn read_from(url: &str) -> Self {
        let range = json!({"key": BASE64_STANDARD.encode("/"), "range_end": BASE64_STANDARD.encode("0")});
        Self::from_json(&call(url, "range", &range)["kvs"])
    }

    pub fn write_to(&self, url: &str) {
        for entry in self.to_json() {
            call(url, "put", &entry);
        }
    }

    pub fn from_json(entries: &Value) -> Self {
        let bytes = |text: &Value| BASE64_STANDARD.decode(text.as_str().unwrap()).unwrap();
        let entry =
            |entry: &Value| (String::from_utf8(bytes(&entry["key"])).unwrap(), bytes(&entry["value"]));
        Self(entries.as_array().unwrap().iter().map(entry).collect())
    }

    pub fn to_json(&self) -> Vec<Value> {
        let entry = |(key, value): &(String, Vec<u8>)| json!({"key": BASE64_STANDARD.encode(key), "value": BASE64_STANDARD.encode(value)});
        self.0.iter().map(entry).collect()
    }
}
