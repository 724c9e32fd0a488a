//! Token bytes and chat templates, on a small SentencePiece-style tokenizer.

use logitguard::model::Model;
use logitguard::models::{EncodeError, LoadError, Message, Tokenizer};
use serde_json::{Value, json};

use crate::support::Tiny;

pub fn llama2_decoder() -> Value {
    json!({ "type": "Sequence", "decoders": [
        { "type": "Replace", "pattern": { "String": "▁" }, "content": " " },
        { "type": "ByteFallback" },
        { "type": "Fuse" },
        { "type": "Strip", "content": " ", "start": 1, "stop": 0 },
    ] })
}

/// It adds a BOS, and asks for truncation and padding.
pub fn with_tokenizer(decoder: Value, bytes: std::ops::RangeInclusive<u8>) -> Tiny {
    let words = ["<s>", "</s>", "▁", "h", "i", "▁h", "▁hi"].map(String::from);
    let tokens = words.into_iter().chain(bytes.map(|byte| format!("<0x{byte:02X}>")));
    let vocab: serde_json::Map<_, _> = tokens.enumerate().map(|(id, token)| (token, id.into())).collect();
    let added = |id, content, special| {
        json!({ "id": id, "content": content, "special": special,
                "single_word": false, "lstrip": false, "rstrip": false, "normalized": false })
    };
    let text = |id| json!({ "Sequence": { "id": id, "type_id": 0 } });
    let tokenizer = json!({
        "truncation": { "max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right" },
        "padding": { "strategy": { "Fixed": 64 }, "direction": "Right", "pad_id": 1, "pad_type_id": 0, "pad_token": "</s>" },
        "added_tokens": [added(0, "<s>", true), added(1, "</s>", true), added(vocab.len(), "<tool>", false)],
        "pre_tokenizer": { "type": "Metaspace", "replacement": "▁", "prepend_scheme": "first" },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{ "SpecialToken": { "id": "<s>", "type_id": 0 } }, text("A")],
            "pair": [text("A"), text("B")],
            "special_tokens": { "<s>": { "id": "<s>", "ids": [0], "tokens": ["<s>"] } },
        },
        "decoder": decoder,
        "model": { "type": "BPE", "byte_fallback": true, "vocab": vocab, "merges": ["▁ h", "▁h i"] },
    });
    let tiny = Tiny::new("llama3");
    tiny.write("tokenizer.json", tokenizer.to_string());
    tiny
}

pub fn load(tiny: &Tiny) -> Tokenizer {
    tiny.open().unwrap().load_tokenizer().unwrap().unwrap()
}

pub fn decode(tokenizer: &Tokenizer, ids: &[u32]) -> String {
    let vocabulary = tokenizer.vocabulary();
    let text = String::from_utf8(ids.iter().flat_map(|&id| vocabulary.bytes(id)).copied().collect()).unwrap();
    text.strip_prefix(' ').filter(|_| vocabulary.strips_leading_space()).unwrap_or(&text).to_owned()
}

fn render(template: impl Into<Value>) -> Result<String, EncodeError> {
    let tiny = with_tokenizer(llama2_decoder(), 0..=255);
    let config =
        json!({ "chat_template": template.into(), "bos_token": "<s>", "eos_token": { "content": "</s>" } });
    tiny.write("tokenizer_config.json", config.to_string());
    let tokenizer = load(&tiny);
    let ids = tokenizer.encode_chat(&[Message::new("system", " <é> "), Message::user("hi")])?;
    Ok(decode(&tokenizer, &ids))
}

#[test]
fn a_folder_without_a_tokenizer_gives_none() {
    assert!(Tiny::new("llama3").open().unwrap().load_tokenizer().unwrap().is_none());
}

#[test]
fn plain_text_gets_its_bos_and_is_neither_cut_nor_padded() {
    assert_eq!(load(&with_tokenizer(llama2_decoder(), 0..=255)).encode("hi hi hi").unwrap(), [0, 6, 6, 6]);
}

#[test]
fn sentencepiece_bytes_join_to_what_tokenizers_decodes() {
    let metaspace = |scheme| json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme });
    for decoder in [llama2_decoder(), metaspace("always"), metaspace("never")] {
        let tiny = with_tokenizer(decoder, 0..=255);
        let (ours, theirs) =
            (load(&tiny), tokenizers::Tokenizer::from_file(tiny.path("tokenizer.json")).unwrap());
        for text in ["hi  hi", "é 日本\n🦀", "hi<tool> hi</s>"] {
            let ids = ours.encode(text).unwrap();
            for ids in [&ids[..], &ids[1..]] {
                assert_eq!(decode(&ours, ids), theirs.decode(ids, false).unwrap());
            }
        }
        assert_eq!([0, 1, 6, 263].map(|id| ours.vocabulary().is_special(id)), [true, true, false, false]);
    }
}

#[test]
fn other_decoders_and_damaged_tokenizers_are_refused() {
    let mut strips_each_token = llama2_decoder();
    strips_each_token["decoders"].as_array_mut().unwrap().remove(2);
    for decoder in
        [Value::Null, json!({ "type": "WordPiece", "prefix": "##", "cleanup": true }), strips_each_token]
    {
        let error = with_tokenizer(decoder, 0..=255).open().unwrap().load_tokenizer().unwrap_err();
        assert!(matches!(error, LoadError::Unsupported { what: "tokenizer decoder", .. }), "{error}");
    }
    let tiny = Tiny::new("llama3");
    for text in ["{}", r#"{"decoder": {"type": "#] {
        tiny.write("tokenizer.json", text);
        tiny.assert_refused("tokenizer.json is invalid");
    }
}

#[test]
fn the_vocabulary_is_the_smaller_of_the_head_and_the_tokenizer() {
    let narrow = with_tokenizer(llama2_decoder(), 0..=99);
    assert_eq!((narrow.model(1, 16).spec().vocab_size(), narrow.logits(&[1])[0].len()), (108, 203));
    assert_eq!(with_tokenizer(llama2_decoder(), 0..=255).model(1, 16).spec().vocab_size(), 203);
}

#[test]
fn templates_render_as_in_transformers() {
    for (template, expected) in [
        ("{{ bos_token }}{{ messages[-1].content }}{{ eos_token }}{{ unk_token }}", "<s>hi</s>"),
        ("{% if add_generation_prompt and tools is none %}go{% endif %}", "go"),
        (
            "{% for m in messages %}\r\n  {% if true %}\n{{ m.role }}\n  {% endif %}\n{% endfor %}",
            "system\nuser\n",
        ),
        ("{{ messages[0]['content'].strip().upper() }}", "<É>"),
        ("a\n  {% generation %}\nb {%- endgeneration -%} generation", "a\nbgeneration"),
        ("{{ messages[0] | tojson }}", r#"{"role": "system", "content": " <é> "}"#),
        (
            "{{ {'b': [1], 'a': []} | tojson(indent=1, sort_keys=true) }}",
            "{\n \"a\": [],\n \"b\": [\n  1\n ]\n}",
        ),
        ("{{ ['é', none] | tojson(ensure_ascii=true, separators=(',', ':')) }}", r#"["\u00e9",null]"#),
        ("{{ strftime_now('%d %b %Y') | length }}", "11"),
    ] {
        assert_eq!(render(template).unwrap(), expected);
    }
}

#[test]
fn the_template_comes_from_its_own_file_or_the_default_of_a_list() {
    let list = json!([{ "name": "tool_use", "template": "a" }, { "name": "default", "template": "b" }]);
    assert_eq!(render(list).unwrap(), "b");

    let tiny = with_tokenizer(llama2_decoder(), 0..=255);
    tiny.write("tokenizer_config.json", r#"{"chat_template": "old"}"#);
    tiny.write("special_tokens_map.json", r#"{"bos_token": "<s>"}"#);
    tiny.write("chat_template.jinja", "{{ bos_token }} hi\n");
    assert_eq!(load(&tiny).encode_chat(&[Message::user("")]).unwrap(), [0, 6]);
}

#[test]
fn a_missing_malformed_or_refusing_template_is_an_error() {
    assert!(matches!(render(Value::Null), Err(EncodeError::NoChatTemplate)));
    assert!(matches!(render("{% if %}"), Err(EncodeError::ChatTemplate(_))));
    assert!(
        render("{{ raise_exception('no system role') }}").unwrap_err().to_string().contains("no system role")
    );
}

/// The expected texts are those of Jinja 3.1.6.
#[test]
fn tests_methods_and_formatting_are_those_of_python() {
    for (template, expected) in [
        (
            "{{ 1 if none is iterable else 0 }}{{ 1 if 'a' is iterable else 0 }}{{ 1 if 3 is iterable else 0 }}",
            "010",
        ),
        ("{% for x in ['a', {}, [], none, 1] %}{{ 1 if x is sequence else 0 }}{% endfor %}", "11100"),
        (
            "{{ 'a::é::c'.rsplit('::', 1) | join('/') }},{{ ' a b  c '.rsplit(none, 1) | join('/') }},{{ 'aaa'.rsplit('aa') | join('/') }}",
            "a::é/c, a b/c,a/",
        ),
        (
            "{{ 'a=b=c'.partition('=') | join('/') }},{{ 'a=b=c'.rpartition('=') | join('/') }},{{ 'a'.partition('=') | join('/') }},{{ 'a'.rpartition('=') | join('/') }}",
            "a/=/b=c,a=b/=/c,a//,//a",
        ),
        (
            "{{ 'aab'.removeprefix('a') }},{{ 'abb'.removesuffix('b') }},{{ 'a'.removeprefix('b') }}",
            "ab,ab,a",
        ),
        ("{{ 'éab a'.index('a') }},{{ 'éab a'.rindex('a') }},{{ ['x', 'y'].index('y') }}", "1,4,1"),
        (
            "{{ '%s: %03d%%' % ('a)', 7) ~ '!' }}{{ '%s'%messages[-1]['role'] | upper + '.' }}{{ '%(a)s' % {'a': 1} }}{{ '%.1f' % -0.25 }}",
            "a): 007%!USER.1-0.2",
        ),
        (
            "{% set f = '<%s>' %}{{ f % 'a' }}{{ (f ~ '%d') % ('b', 2) }}{{ '[%s]' % (f % 1) }}{{ {'k': f}.k % 2 }} 5% off",
            "<a><b>2[<1>]<2> 5% off",
        ),
        (
            "{% for m in messages %}{{ loop.index0 % 2 == 0 and 'e' or 'o' }}{% endfor %},{{ -7 % 3 }},{{ 2 * 3 % 4 }},{{ 7 % 4 * 2 }},{{ 9 % 2 ** 2 }},{{ 17 % 7 % 2 }},{{ 1 + 5%3 }},{{ 7.5 % 2 }},{{ messages|length % 2 }}",
            "eo,2,2,6,1,1,3,1.5,0",
        ),
        (
            "{{ 3 * ('%d' % 10)|length % 4 }},{{ {'a': {'b': 1}}.a.b ~ ' {{ 50% off }}' }},{{ {'a': {'b': '%d'}}.a.b % 1 }}",
            "2,1 {{ 50% off }},1",
        ),
        (
            "{{ 7 % '4' | int (2) }},{{ 7 % [4] [0] }},{{ 7 % - 3 }},{{ 7 % 25e-1 }},{{ 7 % (2)if(false)else(9) }},{{ 7 % 2.5 }}",
            "3,3,-2,2.0,9,2.0",
        ),
        (
            "{% set x = '%d' % 3 %}{% if x == '3' %}'5' % {{ 7 % 4 }}{% endif %}{# it's #}{% raw %}{{ 'a' % b }}{% endraw %}{{ \"'a' % b\" }}",
            "'5' % 3{{ 'a' % b }}'a' % b",
        ),
    ] {
        assert_eq!(render(template).unwrap(), expected, "{template}");
    }
    for template in ["{{ 'a'.index('b') }}", "{{ [1].index(2) }}", "{{ 'a'.partition('') }}", "{{ 'a' % "] {
        assert!(matches!(render(template), Err(EncodeError::ChatTemplate(_))), "{template}");
    }
}

#[test]
fn an_eos_that_only_the_tokenizers_files_name_ends_a_request() {
    for (file, token) in [
        ("tokenizer_config.json", json!("<tool>")),
        ("special_tokens_map.json", json!({ "content": "<tool>" })),
    ] {
        let tiny = with_tokenizer(llama2_decoder(), 0..=9);
        let eos = || tiny.open().unwrap().spec().unwrap().eos_token_ids().to_vec();
        let before = eos();
        tiny.write(file, json!({ "eos_token": token }).to_string());
        assert_eq!(eos(), [&before[..], &[17]].concat());
    }
}

#[test]
fn tokens_that_only_the_config_lists_have_its_ids() {
    let tiny = with_tokenizer(llama2_decoder(), 0..=9);
    let listed = json!({
        "3": { "content": "<taken>" },
        "18": { "content": "<a>", "special": true },
        "25": { "content": "<b>", "normalized": false },
    });
    tiny.write(
        "tokenizer_config.json",
        json!({ "added_tokens_decoder": listed, "eos_token": "<a>" }).to_string(),
    );
    let (tokenizer, spec) = (load(&tiny), tiny.open().unwrap().spec().unwrap());
    assert_eq!(tokenizer.encode("<b><tool><a>h").unwrap(), [0, 25, 17, 18, 3]);
    assert_eq!(decode(&tokenizer, &[25, 17, 18, 3]), "<b><tool><a>h");
    assert_eq!([18, 25].map(|id| tokenizer.vocabulary().is_special(id)), [true, false]);
    assert_eq!((spec.vocab_size(), spec.eos_token_ids().last()), (26, Some(&18)));
}

#[test]
fn an_added_token_of_a_byte_level_tokenizer_comes_out_as_it_was_written() {
    let level = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false });
    let added = ["Ġa", "Začnimo", "café", "日本"].into_iter().zip(2..).map(|(content, id)| {
        json!({ "id": id, "content": content, "special": false,
                "single_word": false, "lstrip": false, "rstrip": false, "normalized": false })
    });
    let model = json!({ "type": "BPE", "vocab": { "Ġ": 0, "a": 1, "Ġa": 2 }, "merges": ["Ġ a"] });
    let file = json!({ "added_tokens": Value::from_iter(added), "pre_tokenizer": level, "decoder": level, "model": model });
    let tiny = Tiny::new("llama3");
    tiny.write("tokenizer.json", file.to_string());
    let (tokenizer, text) = (load(&tiny), "Začnimo acafé日本");
    assert_eq!(tokenizer.encode(text).unwrap(), [3, 2, 4, 5]);
    assert_eq!(decode(&tokenizer, &[3, 2, 4, 5]), text);
}
