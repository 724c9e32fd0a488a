//! A checkpoint's text files, as editors and shells save them.

use logitguard::models::Message;
use serde_json::json;

use crate::support::{Tiny, bits};
use crate::tokenizer::{llama2_decoder, load, with_tokenizer};

const FILES: [&str; 7] = [
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
];

fn with_every_file() -> Tiny {
    let tiny = with_tokenizer(llama2_decoder(), 0..=255).sharded();
    tiny.write("tokenizer_config.json", format!("{:#}", json!({"bos_token": "<s>"})));
    tiny.write("special_tokens_map.json", format!("{:#}", json!({"eos_token": "</s>"})));
    tiny.write("chat_template.jinja", "{{ bos_token }}é\n{% if true %}\nhi\n{% endif %}\n{{ eos_token }}\n");
    tiny
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

#[test]
fn a_checkpoint_reads_the_same_however_its_files_were_saved() {
    let result = |tiny: &Tiny| {
        let eos = tiny.open().unwrap().spec().unwrap().eos_token_ids().to_vec();
        (bits(&tiny.logits(&[1])), eos, load(tiny).encode_chat(&[Message::user("")]).unwrap())
    };
    let expected = result(&with_every_file());
    let ways: [fn(&str) -> Vec<u8>; 5] = [
        |text| format!("\u{feff}{text}").into(),
        |text| text.replace('\n', "\r\n").into(),
        |text| text.replace('\n', "\r").into(),
        |text| utf16(&format!("\u{feff}{text}"), u16::to_le_bytes),
        |text| utf16(&format!("\u{feff}{text}"), u16::to_be_bytes),
    ];
    for save in ways {
        let tiny = with_every_file();
        for file in FILES {
            tiny.write(file, save(&std::fs::read_to_string(tiny.path(file)).unwrap()));
        }
        assert_eq!(result(&tiny), expected);
    }
}

#[track_caller]
fn assert_refused(file: &str, contents: &[u8], cause: &str) {
    let tiny = with_every_file();
    tiny.write(file, contents);
    let error = tiny.open().and_then(|it| it.load_model(1).and_then(|_| it.load_tokenizer())).unwrap_err();
    assert!(error.to_string().contains(&format!("{file}{cause}")), "{error}");
}

#[test]
fn a_file_in_another_encoding_is_named() {
    for file in FILES {
        assert_refused(file, b"{\"caf\xe9\": 1}", ": it is not UTF-8");
    }
}

#[test]
fn a_file_that_is_empty_or_not_json_is_told_so() {
    for file in FILES.into_iter().filter(|file| file.ends_with(".json")) {
        assert_refused(file, b"\n", " is invalid: it is empty");
        assert_refused(file, b"// note\n{}", " is invalid: not a JSON object: expected value at line 1");
    }
    let tiny = with_every_file();
    tiny.write("chat_template.jinja", "");
    assert!(load(&tiny).encode_chat(&[Message::user("hi")]).unwrap_err().to_string().contains("it is empty"));
}
