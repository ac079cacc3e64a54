//! How a rule's glob meets a request's path. Servers read paths in many ways, so a rule that allows takes only what
//! they all read alike, and a rule that denies takes all that any of them might.

use percent_encoding::percent_decode_str;
use wildmatch::WildMatchPattern;

pub fn matches(path: &str, glob: &str) -> bool {
    WildMatchPattern::<'*', '\0'>::new(glob).matches(path)
}

/// Whether every server would read this path as a glob does.
pub fn is_plain(path: &str) -> bool {
    let path = path.to_ascii_lowercase().replace("%2e", ".").replace("%3b", ";");
    // npm writes a scoped package's name as `@scope%2fname`.
    let is_scoped = |segment: &str| segment.starts_with('@') || segment.starts_with("%40");
    let mut segments = path.split('/').flat_map(|segment| segment.splitn(1 + usize::from(is_scoped(segment)), "%2f"));
    segments.all(|segment| {
        !matches!(segment, "." | "..")
            && !["%2f", "%5c", "%25", "%00", "\\", ";"].iter().any(|odd| segment.contains(odd))
    })
}

/// Whether some server might read this path as one that the glob matches.
pub fn may_be(path: &str, glob: &str) -> bool {
    let loosely = |text: &str| {
        let mut characters: Vec<_> = percent_decode_str(text).decode_utf8_lossy().to_lowercase().chars().collect();
        characters.dedup_by(|a, b| (*a, *b) == ('/', '/'));
        String::from_iter(characters)
    };
    let (loose, glob) = (loosely(path), loosely(glob));
    let bare = loose.trim_end_matches('/');
    !is_plain(path) || matches(bare, &glob) || matches(&format!("{bare}/"), &glob)
}
