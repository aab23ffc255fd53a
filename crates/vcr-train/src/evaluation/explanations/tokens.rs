//! Words as the Penn Treebank splits them, in lower case and without punctuation.

const CLITICS: [&str; 7] = ["n't", "'s", "'re", "'ve", "'ll", "'d", "'m"];
/// Each is two words, of which the first has three letters.
const COMPOUNDS: [&str; 4] = ["cannot", "gonna", "wanna", "gotta"];
const BRACKETS: [(char, &str); 6] = [
    ('(', "-lrb-"),
    (')', "-rrb-"),
    ('[', "-lsb-"),
    (']', "-rsb-"),
    ('{', "-lcb-"),
    ('}', "-rcb-"),
];
const PUNCTUATION: &str = "'\"`“”.?!,:;-–—…";

/// Text that COCO's tokeniser has split stays as it is, apart from the full stop of an abbreviation.
pub fn tokens(text: &str) -> Vec<String> {
    let (text, mut tokens) = (text.to_lowercase().replace(['’', '‘'], "'"), Vec::new());
    for chunk in text.split_whitespace() {
        if CLITICS.contains(&chunk) || BRACKETS.iter().any(|bracket| bracket.1 == chunk) {
            tokens.push(chunk.into());
            continue;
        }
        let (characters, mut word) = (Vec::from_iter(chunk.chars()), String::new());
        for (at, &character) in characters.iter().enumerate() {
            let around = word.chars().last().zip(characters.get(at + 1).copied());
            if character.is_alphanumeric() || around.is_some_and(|around| joins(character, around))
            {
                word.push(character);
                continue;
            }
            push_word(&mut tokens, &std::mem::take(&mut word));
            // COCO's script means to drop brackets too, but looks for them in capitals.
            let bracket = BRACKETS.iter().find(|bracket| bracket.0 == character);
            if !PUNCTUATION.contains(character) {
                tokens.push(bracket.map_or(character.into(), |bracket| bracket.1.into()));
            }
        }
        push_word(&mut tokens, &word);
    }
    tokens
}

/// Whether a mark between two characters is a part of their word, as in `t-shirt` and `3,000`.
fn joins(mark: char, (before, after): (char, char)) -> bool {
    match mark {
        '-' | '\'' | '/' | '.' | '_' => after.is_alphanumeric(),
        ',' | ':' => before.is_ascii_digit() && after.is_ascii_digit(),
        _ => false,
    }
}

fn push_word(tokens: &mut Vec<String>, word: &str) {
    let clitic = CLITICS.iter().find_map(|clitic| word.strip_suffix(clitic));
    let cut = if COMPOUNDS.contains(&word) { 3 } else { clitic.unwrap_or(word).len() };
    tokens.extend(
        [&word[..cut], &word[cut..]].into_iter().filter(|part| !part.is_empty()).map(String::from),
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_split_as_the_treebank_splits_it_and_then_stays() {
        let typed = "The dog’s T-shirt (red) can't cost $3,000.50; dogs' \"toys\" cannot--no, 5%!";
        let split =
            "the dog 's t-shirt -lrb- red -rrb- ca n't cost $ 3,000.50 dogs toys can not no 5 %";
        assert_eq!([typed, split].map(|text| tokens(text).join(" ")), [split; 2]);
    }
}
