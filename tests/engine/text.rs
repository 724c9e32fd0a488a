//! Incremental text against a model that sees the whole text at once.

use logitguard::TokenId;
use logitguard::text::{Detokenizer, StopStrings, Vocabulary};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// The stop that ends first after byte `from`, and of those the first in the list: its index and end.
fn first_stop(text: &[u8], stops: &[String], from: usize) -> Option<(usize, usize)> {
    (from + 1..=text.len())
        .find_map(|end| Some((stops.iter().position(|stop| text[..end].ends_with(stop.as_bytes()))?, end)))
}

/// Characters of every length, and bytes that are none, cut into tokens anywhere.
fn pieces() -> impl Strategy<Value = Vec<Vec<u8>>> {
    let good = ["a", "a", "a", "b", "b", "é", "€", "😀"].map(str::as_bytes);
    let bad: [&[u8]; 4] = [b"\xFF", b"\x82", b"\xE2\x82", b"\xED\xA0"];
    let atoms = vec(prop::sample::select([&good[..], &bad].concat()), 0..24);
    (atoms, vec(0..5usize, 24)).prop_map(|(atoms, lengths)| {
        let mut bytes = atoms.into_iter().flatten().copied();
        lengths.into_iter().map(|len| bytes.by_ref().take(len).collect()).collect()
    })
}

fn stops() -> impl Strategy<Value = Vec<String>> {
    let character = prop::sample::select(&['a', 'a', 'b', 'é', '€'][..]);
    vec(vec(character, 1..5).prop_map(String::from_iter), 0..4)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..ProptestConfig::with_cases(1000)
    })]

    #[test]
    fn the_stream_joins_up_to_the_whole_text_cut_at_its_first_stop(
        pieces in pieces(),
        stops in stops(),
        (prompt_len, min_tokens) in (0..3usize, 0..6usize),
        (echo, include) in any::<(bool, bool)>(),
        reads in vec(prop::option::of(0..3usize), 24),
    ) {
        let (prompt, output) = pieces.split_at(prompt_len);
        let whole = output.concat();
        let found = first_stop(&whole, &stops, output[..min_tokens].concat().len());
        let kept = found.map_or(whole.len(), |(index, end)| if include { end } else { end - stops[index].len() });
        let expected = [if echo { prompt.concat() } else { Vec::new() }, whole[..kept].to_vec()].concat();

        let ids: Vec<_> = (0..pieces.len() as TokenId).collect();
        let mut text = Detokenizer::new(Vocabulary::new(&pieces).into())
            .with_stops(StopStrings::new(&stops).unwrap())
            .with_min_tokens(min_tokens)
            .with_include_stop_str_in_output(include)
            .with_prompt(&ids[..prompt_len], echo);
        let (mut streamed, mut seen) = (String::new(), 0);
        for (&id, read) in ids[prompt_len..].iter().zip(reads) {
            seen += pieces[id as usize].len();
            prop_assert_eq!(text.push(id), found.filter(|&(_, end)| end <= seen).map(|(index, _)| index));
            streamed.extend(read.map(|held| text.read_holding(held)));
        }
        prop_assert_eq!(streamed + &text.finish(), String::from_utf8_lossy(&expected));
    }

    #[test]
    fn stop_strings_report_each_pieces_first_match_and_hold_no_more_than_they_must(
        pieces in pieces(),
        stops in stops(),
    ) {
        let (mut matcher, mut whole) = (StopStrings::new(&stops).unwrap(), Vec::new());
        for piece in pieces {
            whole.extend(&piece);
            let expected = first_stop(&whole, &stops, whole.len() - piece.len())
                .map(|(index, end)| (index, end - stops[index].len()..end));
            prop_assert_eq!(matcher.push(&piece).map(|found| (found.index(), found.bytes())), expected);
            let starts = stops.iter().flat_map(|stop| (0..stop.len()).map(|len| &stop.as_bytes()[..len]));
            let pending = starts.filter(|start| whole.ends_with(start)).map(<[u8]>::len).max();
            prop_assert_eq!(matcher.pending(), pending.unwrap_or(0));
        }
    }
}

#[test]
fn an_invalid_byte_is_sent_at_once_and_an_unfinished_character_waits() {
    let mut text = Detokenizer::new(Vocabulary::new([&b"\xFF"[..], b"a\xC3", b"\xA9"]).into());
    let reads = [0, 1, 2].map(|id| {
        text.push(id);
        text.read()
    });
    assert_eq!(reads, ["\u{FFFD}", "a", "é"]);
}

#[test]
fn a_leading_space_is_dropped_only_at_the_very_start_of_the_text() {
    let vocabulary = Vocabulary::new(["<s>", " a"]).with_special([0]).with_leading_space_stripped(true);
    for (prompt, echo, expected) in
        [(&[0][..], false, "a a"), (&[0, 1], false, " a a"), (&[0, 1], true, "a a a")]
    {
        let mut text = Detokenizer::new(vocabulary.clone().into()).with_prompt(prompt, echo);
        for id in [1, 0, 99, 1] {
            text.push(id);
        }
        assert_eq!(text.finish(), expected);
    }
}

#[test]
fn a_stop_words_text_is_cut_however_many_tokens_are_said_to_match() {
    for (matched, expected) in [(0, "ab"), (1, "ab"), (2, "a"), (usize::MAX, "")] {
        let mut text = Detokenizer::new(Vocabulary::new(["a", "b", "c"]).into());
        assert_eq!([text.push(0), text.push(1)], [None, None]);
        text.push_stop_token(2, matched);
        assert_eq!(text.read() + &text.finish(), expected);
    }
}

#[test]
fn a_stop_string_matches_a_hidden_token_only_by_its_whole_name() {
    let vocabulary = Vocabulary::new(["a", "\n", "<|x|>", "user:", "b"]).with_special([2]);
    // The text, and the text that keeps its stop string.
    for (stop, expected) in [
        ("<|x|>", Some(["a\n", "a\n"])),
        ("\n<|x|>", Some(["a", "a\n"])),
        ("\n<|x|>user", Some(["a", "a\nuser"])),
        ("\nuser", Some(["a", "a\nuser"])),
        ("|", None),
        (">user", None),
    ] {
        for keeps in [false, true] {
            let text =
                Detokenizer::new(vocabulary.clone().into()).with_stops(StopStrings::new([stop]).unwrap());
            let (mut text, mut read, mut stopped) =
                (text.with_include_stop_str_in_output(keeps), String::new(), None);
            for token in 0..5 {
                stopped = text.push(token);
                read += &text.read();
            }
            let whole = expected.map_or("a\nuser:b", |it| it[usize::from(keeps)]);
            assert_eq!(
                (read + &text.finish(), stopped.is_some()),
                (whole.to_owned(), expected.is_some()),
                "{stop}"
            );
        }
    }
}
