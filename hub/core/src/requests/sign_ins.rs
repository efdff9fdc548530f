//! Tells whoever asks for a link where the console is. The console checks the SignIn itself, when the link is used.

use std::sync::Arc;

use spokesync_api::{SignIn, SignInStatus, UserInfo};
use spokesync_runtime::watch::WatchEvent;

use super::table::Requests;
use crate::{
    effects::Effects,
    model::{Key, Settings, Write, WriteKey},
};

pub struct SignIns {
    settings: Arc<Settings>,
    requests: Requests<UserInfo, SignInStatus, ()>,
}

impl SignIns {
    pub fn new(settings: Arc<Settings>) -> Self {
        Self { settings, requests: Requests::new(WriteKey::SignIn).lasting(SignIn::LIFETIME) }
    }

    pub fn observe(&mut self, event: WatchEvent) {
        self.requests.observe(event);
    }

    pub fn sync(&mut self, fx: &mut Effects) {
        self.requests.sync(fx, |_, _, _| ());
    }

    pub fn write(&self, key: &Key, fx: &mut Effects) -> Option<Write> {
        let mut answer = SignInStatus::default();
        match &self.settings.console_url {
            Some(url) => answer.url.clone_from(url),
            None => answer.refusal = "the hub serves no console; start it with --console-listen".into(),
        }
        self.requests.write::<SignIn>(key, |_, ()| Some(answer), fx)
    }
}
