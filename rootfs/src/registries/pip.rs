//! `pip.conf`, and the logins in `.netrc` for the hosts that it names.

use url::Url;

use super::{Login, Mirrors, Proof, Sources, as_folder, ini, login_in, web_url, without_login};

/// Where the common servers keep an index's files, beside its `simple/`.
const FILE_FOLDERS: [&str; 3] = ["../packages/", "../files/", "../download/"];

pub fn read(sources: &Sources<'_>, mirrors: &mut Mirrors, logins: &mut Vec<Login>) {
    let Sources { variable, home, config, root } = sources;
    let files = [
        config.join("pip/pip.conf"),
        home.join(".pip/pip.conf"),
        root.join("etc/pip.conf"),
        root.join("etc/xdg/pip/pip.conf"),
    ];
    let settings = ini::settings(&files, &['=', ':']);
    let mut indexes = |key: &str| -> Vec<Url> {
        let underscored = key.replace('-', "_");
        let from_file = || Some(settings.get(key).or_else(|| settings.get(&underscored))?.join(" "));
        let text = variable(&format!("PIP_{}", underscored.to_uppercase())).or_else(from_file).unwrap_or_default();
        let index = |url: Url| {
            let folder = as_folder(&url);
            let beside = FILE_FOLDERS.iter().filter(|_| folder.path().ends_with("/simple/"));
            let places =
                [folder.clone()].into_iter().chain(beside.filter_map(|files| folder.join(files).ok())).collect();
            let proof = login_in(&url).or_else(|| netrc_login(&ini::text(&home.join(".netrc")), url.host_str()?));
            logins.extend(proof.map(|proof| Login { client: "pip", places, except: Vec::new(), proof }));
            without_login(&url)
        };
        text.split_whitespace().filter_map(web_url).map(index).collect()
    };
    mirrors.pip = indexes("index-url").into_iter().next();
    mirrors.pip_extra = indexes("extra-index-url");
}

fn netrc_login(text: &str, host: &str) -> Option<Proof> {
    let words: Vec<_> =
        text.lines().filter(|line| !line.trim_start().starts_with('#')).flat_map(str::split_whitespace).collect();
    let entry =
        words.split(|word| matches!(*word, "machine" | "default")).find(|entry| entry.first() == Some(&host))?;
    let field = |name: &str| {
        entry[1..].as_chunks().0.iter().find(|[key, _]| *key == name).map(|[_, value]| (*value).to_owned())
    };
    Some(Proof::Basic(field("login")?, field("password")?))
}

pub fn guest_files(mirrors: &Mirrors) -> Vec<(&'static str, String)> {
    let index: String = mirrors.pip.iter().map(|url| format!("index-url = {url}\n")).collect();
    let extra: String = mirrors.pip_extra.iter().map(|url| format!(" {url}")).collect();
    let extra = if extra.is_empty() { extra } else { format!("extra-index-url ={extra}\n") };
    // The machine is the agent's own, so there is no system to protect from `pip install`.
    let pip = format!("[global]\n{index}{extra}break-system-packages = true\ndisable-pip-version-check = true\n");
    let all = mirrors.pip_extra.iter().map(|url| (url, false)).chain(mirrors.pip.iter().map(|url| (url, true)));
    let uv = all.map(|(url, default)| format!("[[index]]\nurl = {:?}\ndefault = {default}\n", url.as_str())).collect();
    vec![("/etc/pip.conf", pip), ("/etc/uv/uv.toml", uv)]
}
