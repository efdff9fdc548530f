//! The request that brings a notification to each kind of receiver. Text from clusters and commits goes only into
//! fields that the receiver shows as plain text.

use serde_json::{Value, json};
use spokesync_api::{
    CommitPhase, CommitState, GitProvider, Notification, NotificationEvent as Event, NotifierSpec,
    NotifierType,
};
use spokesync_render::fetch::{Access, Post, PostError};
use spokesync_runtime::Name;

use crate::sources::repository_at;

/// Slack's limit for the text of a section.
const SLACK_TEXT: usize = 3000;
/// GitHub's limit for the description of a status, which is the lowest of the three.
const DESCRIPTION: usize = 140;
const CONTEXT: usize = 255;

pub struct Receiver<'a> {
    name: &'a Name,
    uid: &'a str,
    kind: Kind,
    address: String,
    access: Access,
}

enum Kind {
    CloudEvents,
    Slack,
    Teams,
    /// It has the URL that a commit's hash is appended to.
    Commits(GitProvider, String),
}

/// Whether the error only says that the receiver has this status already. GitLab refuses a state that a commit has.
pub fn is_a_repeat(spec: &NotifierSpec, error: &PostError) -> bool {
    let may_be_gitlab = spec.provider.is_none_or(|provider| provider == GitProvider::GitLab);
    spec.r#type == NotifierType::CommitStatus && may_be_gitlab && error.code == Some(400)
}

/// Finds the API for the statuses of the repository at a web address.
fn statuses_of(address: &str, provider: Option<GitProvider>) -> Result<Kind, String> {
    const FAULT: &str = "address must be the repository's web address, such as https://github.com/team/repo";
    let (scheme, rest) = address.split_once("://").ok_or(FAULT)?;
    let (host, path) = rest.trim_end_matches('/').trim_end_matches(".git").split_once('/').ok_or(FAULT)?;
    let (base, repository) = match Vec::from_iter(path.rsplitn(3, '/'))[..] {
        [name, owner] => (String::new(), format!("{owner}/{name}")),
        [name, owner, base] => (format!("/{base}"), format!("{owner}/{name}")),
        _ => return Err(FAULT.into()),
    };
    let provider = match (provider, host) {
        (Some(provider), _) => provider,
        (None, "github.com") => GitProvider::GitHub,
        (None, "gitlab.com") => GitProvider::GitLab,
        (None, _) => return Err("set provider to GitHub, GitLab or Gitea".into()),
    };
    let api = match provider {
        GitProvider::GitHub if host == "github.com" => format!("api.github.com/repos/{repository}"),
        GitProvider::GitHub if host.ends_with(".ghe.com") => format!("api.{host}/repos/{repository}"),
        GitProvider::GitHub => format!("{host}/api/v3/repos/{repository}"),
        GitProvider::GitLab => format!("{host}/api/v4/projects/{}", path.replace('/', "%2F")),
        GitProvider::Gitea => format!("{host}{base}/api/v1/repos/{repository}"),
    };
    Ok(Kind::Commits(provider, format!("{scheme}://{api}/statuses/")))
}

/// The first characters of a text. Receivers count characters, not bytes.
fn cut(text: &str, most: usize) -> String {
    if text.chars().count() <= most {
        text.into()
    } else {
        text.chars().take(most - 1).chain(['…']).collect()
    }
}

fn headline(Notification { event, subjects, count, .. }: &Notification) -> String {
    let what = match event {
        Some(Event::Failed) => "Failed",
        Some(Event::RolledBack) => "Rolled back",
        Some(Event::ApprovalNeeded) => "Approval needed",
        Some(Event::DeletionsHeld) => "Deletions held",
        Some(Event::ClusterDisconnected) => "Disconnected",
        Some(Event::Recovered) => "Recovered",
        Some(Event::Delivered) => "Delivered",
        None => "Status",
    };
    let more = count - subjects.len() as i64;
    let more = if more > 0 { format!(" and {more} more") } else { String::new() };
    format!("{what}: {}{more}", subjects.join(", "))
}

impl<'a> Receiver<'a> {
    pub fn new(name: &'a Name, uid: &'a str, spec: &NotifierSpec, access: Access) -> Result<Self, String> {
        let lacks = |key: &str| format!("the Secret {} has no key {key}", spec.secret_ref.name);
        let address = access.text("address").ok_or_else(|| lacks("address"))?.trim().to_owned();
        let is_allowed = address.starts_with("https://") || spec.insecure && address.starts_with("http://");
        if !is_allowed {
            return Err("address must start with https://, or with http:// if insecure is true".into());
        }
        let kind = match spec.r#type {
            NotifierType::CloudEvents => Kind::CloudEvents,
            NotifierType::Slack => Kind::Slack,
            NotifierType::Teams => Kind::Teams,
            NotifierType::CommitStatus if access.text("token").is_none() => return Err(lacks("token")),
            NotifierType::CommitStatus => statuses_of(&address, spec.provider)?,
        };
        Ok(Self { name, uid, kind, address, access })
    }

    /// The ID of the repository whose commits get statuses, if there is one.
    pub fn repository(&self) -> Option<String> {
        matches!(self.kind, Kind::Commits(..)).then(|| repository_at(&self.address))
    }

    pub fn post(&self, notification: &Notification) -> Post {
        let mut url = self.address.clone();
        let mut content_type = "application/json";
        let body = match &self.kind {
            Kind::CloudEvents => {
                content_type = "application/cloudevents+json; charset=utf-8";
                self.cloud_event(notification)
            }
            Kind::Slack => slack(notification),
            Kind::Teams => teams(notification),
            Kind::Commits(provider, statuses) => {
                let sha = notification.commit.as_ref().map_or("", |commit| &commit.sha);
                url = format!("{statuses}{}", String::from_iter(sha.chars().filter(char::is_ascii_hexdigit)));
                commit_status(*provider, notification)
            }
        };
        let authorization = self.access.text("token").map(|token| format!("Bearer {}", token.trim()));
        Post { url, authorization, content_type, body: body.to_string(), access: self.access.clone() }
    }

    fn cloud_event(&self, notification: &Notification) -> Value {
        let Notification { id, time, event, subjects, count, message, .. } = notification;
        let mut body = json!({
            "specversion": "1.0",
            "id": format!("{}-{id}", self.uid),
            "source": format!("/apis/spokesync.io/v1alpha1/namespaces/{}/notifiers/{}", self.name.namespace, self.name.name),
            "type": format!("io.spokesync.{}", json!(event).as_str().unwrap_or("Status")),
            "time": time,
            "datacontenttype": "application/json",
            "data": {"event": event, "subjects": subjects, "count": count, "message": message},
        });
        if let [subject] = &subjects[..] {
            body["subject"] = json!(subject);
        }
        body
    }
}

fn slack(notification: &Notification) -> Value {
    let section = |text: &str| {
        let text = if text.is_empty() { "-".into() } else { cut(text, SLACK_TEXT) };
        json!({"type": "section", "text": {"type": "plain_text", "text": text, "emoji": false}})
    };
    // `text` is what a phone shows. It is markup, so it has only the headline, in which there are only names.
    let headline = headline(notification);
    json!({"text": cut(&headline, SLACK_TEXT), "mrkdwn": false, "blocks": [section(&headline), section(&notification.message)]})
}

fn teams(notification: &Notification) -> Value {
    // A TextBlock would read its text as Markdown.
    let line = |text: &str, weight: &str| json!({"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": text, "weight": weight}]});
    let card = json!({
        "$schema": "http://adaptivecards.io/schemas/adaptive-card.json",
        "type": "AdaptiveCard",
        "version": "1.4",
        "body": [line(&headline(notification), "Bolder"), line(&notification.message, "Default")],
    });
    json!({"type": "message", "attachments": [{"contentType": "application/vnd.microsoft.card.adaptive", "content": card}]})
}

fn commit_status(
    provider: GitProvider,
    Notification { subjects, message, commit, .. }: &Notification,
) -> Value {
    let state = match (commit.as_ref().map(|CommitState { phase, .. }| *phase), provider) {
        (None | Some(CommitPhase::Pending), GitProvider::GitLab) => "running",
        (None | Some(CommitPhase::Pending), _) => "pending",
        (Some(CommitPhase::Succeeded), _) => "success",
        (Some(CommitPhase::Failed), GitProvider::GitLab) => "failed",
        (Some(CommitPhase::Failed), _) => "failure",
        (Some(CommitPhase::Superseded), GitProvider::GitLab) => "canceled",
        (Some(CommitPhase::Superseded), _) => "error",
    };
    let context = cut(&format!("spokesync/{}", subjects.join(",")), CONTEXT);
    // GitHub refuses a description with a character of four bytes.
    let description = String::from_iter(message.chars().filter(|c| c.len_utf8() < 4));
    json!({"state": state, "context": context, "description": cut(&description, DESCRIPTION)})
}
