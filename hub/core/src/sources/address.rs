//! Where a Source fetches from.

use spokesync_api::SourceSpec;
use spokesync_proto::Digest;

/// The Source's URL as reports show it, without any login. A Source that is refused for a login in its URL is still
/// shown.
pub fn url_of(spec: &SourceSpec) -> String {
    let url = match spec {
        SourceSpec { git: Some(git), .. } => git.url.clone(),
        SourceSpec { oci: Some(oci), .. } => oci.url.clone(),
        SourceSpec { helm: Some(helm), .. } => helm.url.clone(),
        SourceSpec { s3: Some(s3), .. } => format!("{}/{}", s3.endpoint.trim_end_matches('/'), s3.bucket),
        SourceSpec { azure_blob: Some(blob), .. } => {
            format!("{}/{}", blob.endpoint.trim_end_matches('/'), blob.container)
        }
        _ => spec.config_map.iter().map(|files| format!("configmap://{}", files.name)).collect(),
    };
    // A query can hold a token.
    without_login(&url).split('?').next().unwrap_or_default().into()
}

fn without_login(url: &str) -> String {
    let Some((scheme, rest)) = url.split_once("://") else { return url.into() };
    let authority = rest.split('/').next().unwrap_or_default();
    let is_a_port = |text: &str| text.parse::<u16>().is_ok();
    // A password with a slash in it ends the authority early. The sign of that is a colon that no port follows.
    let host_and_port = authority.rsplit('@').next().and_then(|host| host.split_once(':'));
    let is_cut = host_and_port.is_some_and(|(host, port)| !host.starts_with('[') && !is_a_port(port));
    // Unless the authority was cut, an at sign that begins a path segment, as in `/@team`, belongs to the path. Any
    // other at sign may end a login.
    let login_end =
        rest.rmatch_indices('@').map(|(at, _)| at).find(|at| is_cut || !rest[..*at].ends_with('/'));
    format!("{scheme}://{}", login_end.map_or(rest, |at| &rest[at + 1..]))
}

/// An ID for the Source's repository. It is the same for the usual spellings of one git repository: over SSH or HTTPS,
/// with or without `.git`. A chart repository has no ID, as a change to one chart moves nothing to another.
pub fn repository_id(spec: &SourceSpec) -> Option<String> {
    spec.helm.is_none().then(|| repository_at(&url_of(spec)))
}

/// The ID of the repository at a URL.
pub fn repository_at(url: &str) -> String {
    let mut url = without_login(url).to_lowercase();
    // As in `git@host:org/repo`.
    if !url.contains("://")
        && let Some((_, place)) = url.split_once('@')
    {
        url = place.replacen(':', "/", 1);
    }
    let (_, place) = url.split_once("://").unwrap_or(("", &url));
    let (host, path) = place.split_once('/').unwrap_or((place, ""));
    let host = host.split(':').next().unwrap_or(host);
    let place = format!("{host}/{}", path.trim_end_matches('/').trim_end_matches(".git"));
    format!("{:.16}", Digest::of(place).to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_is_left_out_and_an_at_sign_in_the_path_is_not() {
        for (url, shown) in [
            ("https://host/@team/repo", "https://host/@team/repo"),
            ("https://host:8443/@team/repo", "https://host:8443/@team/repo"),
            ("https://[::1]:8443/@team/repo", "https://[::1]:8443/@team/repo"),
            ("https://me:secret@host/@team/repo", "https://host/@team/repo"),
            ("https://me:se@cret@host/repo", "https://host/repo"),
            ("https://me:se/cret@host/repo", "https://host/repo"),
            ("https://me:secret/@host/repo", "https://host/repo"),
            ("https://me:123/abc@host/repo", "https://host/repo"),
            ("https://me:se@cr/et@host/repo", "https://host/repo"),
            ("https://to/ken@host/repo", "https://host/repo"),
            ("git@host:org/repo.git", "git@host:org/repo.git"),
        ] {
            assert_eq!(without_login(url), shown);
        }
    }
}
