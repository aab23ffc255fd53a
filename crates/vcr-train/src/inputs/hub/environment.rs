//! The variables that `huggingface_hub` reads, with its defaults.

use std::path::PathBuf;
use std::time::Duration;

use url::Url;

pub struct Environment {
    pub cache: PathBuf,
    /// Where programs keep what they make of downloads.
    pub assets: PathBuf,
    pub endpoint: String,
    pub token: Option<String>,
    pub is_offline: bool,
    /// How long to wait for an answer to HEAD, and for the next bytes of a download.
    pub timeouts: [Duration; 2],
}

impl Environment {
    pub fn read() -> Self {
        let home = folder(&["HF_HOME"]).unwrap_or_else(|| {
            let default = || std::env::home_dir().unwrap_or_default().join(".cache");
            folder(&["XDG_CACHE_HOME"]).unwrap_or_else(default).join("huggingface")
        });
        let token_file = folder(&["HF_TOKEN_PATH"]).unwrap_or(home.join("token"));
        let token = variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"])
            .or_else(|| std::fs::read_to_string(token_file).ok())
            .map(|token| token.trim().to_owned());
        let seconds =
            |name| variable(&[name]).and_then(|text| text.parse().ok()).filter(|&n| n > 0);
        Self {
            cache: folder(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).unwrap_or(home.join("hub")),
            assets: folder(&["HF_ASSETS_CACHE", "HUGGINGFACE_ASSETS_CACHE"])
                .unwrap_or(home.join("assets")),
            endpoint: variable(&["HF_ENDPOINT"]).unwrap_or("https://huggingface.co".into()),
            token: token
                .filter(|token| !token.is_empty() && !is_true(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"])),
            is_offline: is_true(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]),
            timeouts: ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"]
                .map(|name| Duration::from_secs(seconds(name).map_or(10, |n: u32| n.into()))),
        }
    }
}

/// The proxy for the scheme of `url`, unless `no_proxy` names its host.
pub fn proxy_for(url: &Url) -> Option<String> {
    let either_case = |name: String| variable(&[&name, &name.to_uppercase()]);
    let exempt = either_case("no_proxy".into()).unwrap_or_default();
    let proxy = either_case(format!("{}_proxy", url.scheme())).or(either_case("all_proxy".into()));
    proxy.filter(|_| !exempt.split(',').any(|entry| names_host(entry.trim(), url)))
}

/// An entry of `no_proxy` is `*`, or a host or a domain with or without a port.
fn names_host(entry: &str, url: &Url) -> bool {
    let host = format!(".{}", url.host_str().unwrap_or_default().trim_matches(['[', ']']));
    let with_port = format!("{host}:{}", url.port_or_known_default().unwrap_or_default());
    let suffix = format!(".{}", entry.trim_start_matches('.').to_lowercase());
    entry == "*" || host.ends_with(&suffix) || with_port.ends_with(&suffix)
}

/// The first of `names` that is set to more than spaces.
fn variable(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| std::env::var(name).ok().filter(|value| !value.trim().is_empty()))
}

fn is_true(names: &[&str]) -> bool {
    variable(names)
        .is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

/// With `~` and `$NAME` expanded, which a batch script may have left in.
fn folder(names: &[&str]) -> Option<PathBuf> {
    let text = variable(names)?;
    Some(shellexpand::full(&text).map_or(text.clone(), Into::into).into())
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_proxy_names_hosts_domains_and_ports() {
        let url = "https://hub.lab.example/model".parse().unwrap();
        for entry in ["*", "hub.lab.example", ".lab.example", "LAB.example", "lab.example:443"] {
            assert!(super::names_host(entry, &url), "{entry}");
        }
        for entry in ["", "b.example", "lab.example:80", "hub"] {
            assert!(!super::names_host(entry, &url), "{entry}");
        }
    }
}
