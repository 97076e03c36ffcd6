//! Untrusted text, made safe for a terminal.

/// `text` as one line that shows what it holds. Whatever a terminal would obey or hide, such as a control character,
/// a line break or a change of direction, is written as Rust escapes it. Letters of every script stay as they are.
pub fn visible(text: &str) -> String {
    // The library also escapes these, which are harmless.
    const PLAIN: [char; 3] = ['\\', '\'', '"'];
    let mut shown = String::new();
    for piece in text.split_inclusive(PLAIN) {
        let (escaped, plain) = piece.split_at(piece.trim_end_matches(PLAIN).len());
        shown.extend(escaped.escape_debug().chain(plain.chars()));
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn controls_are_spelt_out_and_letters_are_left() {
        assert_eq!(
            visible("a\x1b[2J\r\n\u{9b}\u{202e}\u{2028}\x7f"),
            r"a\u{1b}[2J\r\n\u{9b}\u{202e}\u{2028}\u{7f}"
        );
        let plain = "模型 cafe\u{301} हिन्दी שלום 🙂 \"it's\" C:\\x";
        assert_eq!(visible(plain), plain);
    }
}
