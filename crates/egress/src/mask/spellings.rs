//! The forms in which a server commonly repeats a header's value.

use std::collections::BTreeSet;

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

/// A part of a secret that is shorter than this would also be found where no secret is.
const SHORTEST_PART: usize = 8;
/// All but RFC 3986's unreserved characters.
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// A secret as it is, and in the common encodings.
pub fn spellings(secret: &str) -> BTreeSet<String> {
    // A server does not see the spaces around a header's value.
    let secret = secret.trim_matches([' ', '\t']);
    // A secret may be a whole `Bearer TOKEN`, of which a server shows the token.
    let token = secret.split_once(' ').map(|(_, token)| token.trim_start());
    let mut all = BTreeSet::new();
    for text in token.filter(|token| token.len() >= SHORTEST_PART).into_iter().chain([secret]) {
        all.extend([text.to_owned()].into_iter().chain(in_json(text)).chain(in_url(text)));
        all.extend(["&#39;", "&#x27;"].map(|apostrophe| in_html(text, apostrophe)));
        if text.len() >= SHORTEST_PART {
            all.extend([text.to_ascii_lowercase(), text.to_ascii_uppercase(), hex::encode(text)]);
            all.extend(in_base64(text));
        }
    }
    all.remove("");
    all
}

/// As most encoders write it, and as those of PHP, Python and Go do.
fn in_json(text: &str) -> [String; 4] {
    let plain = text.replace('\\', r"\\").replace('"', "\\\"").replace('\t', r"\t");
    let by_number = |is_escaped: fn(char) -> bool| {
        let mut escaped = String::new();
        for letter in plain.chars() {
            if is_escaped(letter) {
                let mut units = [0; 2];
                let units = letter.encode_utf16(&mut units).iter();
                escaped.extend(units.map(|unit| format!("\\u{unit:04x}")));
            } else {
                escaped.push(letter);
            }
        }
        escaped
    };
    let (python, go) = (by_number(|it| !it.is_ascii()), by_number(|it| "<>&".contains(it)));
    [python.replace('/', r"\/"), python, go, plain]
}

/// As a query's value, a path and a form's field.
fn in_url(text: &str) -> [String; 3] {
    let encoded = utf8_percent_encode(text, RESERVED).to_string();
    [encoded.replace("%2F", "/"), encoded.replace("%20", "+"), encoded]
}

fn in_html(text: &str, apostrophe: &str) -> String {
    let entities =
        [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;"), ('\'', apostrophe)];
    entities.iter().fold(text.into(), |text, (letter, entity)| text.replace(*letter, entity))
}

/// The characters that depend on the secret alone, at each of the three offsets that it can have in
/// a longer text, and in both alphabets.
fn in_base64(text: &str) -> impl Iterator<Item = String> {
    (0..3_usize).flat_map(move |offset| {
        let encoded = BASE64_STANDARD_NO_PAD.encode([&[0; 2][..offset], text.as_bytes()].concat());
        let own = &encoded[(offset * 8).div_ceil(6)..(offset + text.len()) * 8 / 6];
        [own.replace('+', "-").replace('/', "_"), own.into()]
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Python's `json`, `urllib.parse`, `html` and `base64` made these.
    #[test]
    fn common_encodings_are_known() {
        let known = spellings(" k/é\"+<y>?'0 ");
        for echo in [
            r#"{"key": "k/\u00e9\"+<y>?'0"}"#,
            "k%2F%C3%A9%22%2B%3Cy%3E%3F%270",
            "k/%C3%A9%22%2B%3Cy%3E%3F%270",
            "k/é&quot;+&lt;y&gt;?&#x27;0",
            "ay/DqSIrPHk+PycwIQ==",
            "YWsvw6kiKzx5Pj8nMCE=",
            "YWJrL8OpIis8eT4/JzAh",
            "QmVhcmVyIGsvw6kiKzx5Pj8nMCE=",
        ] {
            assert!(known.iter().any(|spelling| echo.contains(spelling)), "{echo}");
        }
    }

    #[test]
    fn a_token_is_known_without_its_scheme_and_a_blank_secret_has_no_spelling() {
        assert!(spellings("Bearer 0123456789").contains("0123456789"));
        assert!(spellings(" ").is_empty());
    }
}
