//! `.npmrc`, which pnpm and Yarn 1 read too.

use base64::prelude::{BASE64_STANDARD, Engine};
use url::Url;

use super::{Login, Mirrors, Proof, Sources, as_folder, ini, login_in, web_url, without_login};

pub fn read(sources: &Sources<'_>, mirrors: &mut Mirrors, logins: &mut Vec<Login>) {
    let system = ["usr/local/etc/npmrc", "usr/etc/npmrc", "etc/npmrc"].map(|path| sources.root.join(path));
    let settings = ini::settings(&[&[sources.home.join(".npmrc")], &system[..]].concat(), &['=']);
    let get = |key: &str| expanded(settings.get(key)?.first()?, sources.variable);
    let mut lend = |url: &Url, proof| {
        // npm's own services, such as making tokens, are under `-/`.
        let except = as_folder(url).join("-/").into_iter().collect();
        logins.push(Login { client: "npm", places: vec![as_folder(url)], except, proof });
    };
    let mut registry = |text: String| {
        let url = web_url(&text)?;
        login_in(&url).into_iter().for_each(|proof| lend(&url, proof));
        Some(without_login(&url))
    };
    let named = ["npm_config_registry", "NPM_CONFIG_REGISTRY"].into_iter().find_map(sources.variable);
    mirrors.npm = named.or_else(|| get("registry")).and_then(&mut registry);
    for key in settings.keys().filter(|key| key.starts_with('@') && key.ends_with(":registry")) {
        mirrors.npm_scopes.extend(get(key).and_then(&mut registry).map(|url| (key.clone(), url)));
    }

    for (place, field) in settings.keys().filter_map(|key| key.strip_prefix("//")?.rsplit_once(':')) {
        let of = |field: &str| get(&format!("//{place}:{field}"));
        let decoded = |field: &str| String::from_utf8(BASE64_STANDARD.decode(of(field)?).ok()?).ok();
        let proof = match field {
            "_authToken" => of(field).map(Proof::Bearer),
            "_auth" => decoded(field)
                .and_then(|login| login.split_once(':').map(|(name, word)| Proof::Basic(name.into(), word.into()))),
            "_password" => of("username").zip(decoded(field)).map(|(name, word)| Proof::Basic(name, word)),
            _ => None,
        };
        // The key has no scheme. It is plain HTTP only if a registry of the user's says so.
        let is_plain = mirrors.urls().any(|url| url.as_str().starts_with(&format!("http://{place}")));
        if let Some((url, proof)) = web_url(&format!("http{}://{place}", if is_plain { "" } else { "s" })).zip(proof) {
            lend(&url, proof);
        }
    }
}

/// With each `${NAME}` replaced. A variable that is not set leaves no value.
fn expanded(text: &str, variable: &dyn Fn(&str) -> Option<String>) -> Option<String> {
    let Some((before, rest)) = text.split_once("${") else { return Some(text.into()) };
    let (name, after) = rest.split_once('}')?;
    Some(format!("{before}{}{}", variable(name.trim_end_matches('?'))?, expanded(after, variable)?))
}

pub fn guest_files(mirrors: &Mirrors) -> Vec<(&'static str, String)> {
    let scopes = mirrors.npm_scopes.iter().map(|(key, url)| (key.as_str(), url));
    let registries = mirrors.npm.iter().map(|url| ("registry", url)).chain(scopes);
    let registries: String = registries.map(|(key, url)| format!("{key}={url}\n")).collect();
    vec![("/etc/npmrc", format!("{registries}prefix=${{HOME}}/.local\nupdate-notifier=false\nfund=false\n"))]
}
