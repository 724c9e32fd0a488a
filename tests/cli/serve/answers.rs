//! Requests that succeed.

use serde_json::{Value, json};

use super::{CHAT, COMPLETIONS, MESSAGES, RESPONSES, Server, request};

#[test]
fn every_route_gives_the_same_text_streamed_or_not() {
    let server = Server::start(&[]);
    let expected = server.post(COMPLETIONS, &request(COMPLETIONS, 200, json!({}))).json();
    let expected = expected["choices"][0]["text"].as_str().unwrap();
    assert_eq!(expected.chars().count(), 200);
    for (route, whole, delta, tokens, last) in [
        (CHAT, "/choices/0/message/content", "/choices/0/delta/content", "completion_tokens", "[DONE]"),
        (COMPLETIONS, "/choices/0/text", "/choices/0/text", "completion_tokens", "[DONE]"),
        (RESPONSES, "/output/0/content/0/text", "/delta", "output_tokens", "response.incomplete"),
        (MESSAGES, "/content/0/text", "/delta/text", "output_tokens", "message_stop"),
    ] {
        let harmless = json!({"user": "u", "tools": [], "top_p": null, "never_heard_of": 1});
        let reply = server.post(route, &request(route, 200, harmless)).json();
        assert_eq!(reply.pointer(whole), Some(&json!(expected)), "{reply}");
        assert_eq!(reply["usage"][tokens], 200);

        let events = server.post(route, &request(route, 200, json!({"stream": true}))).events();
        let text: String = events.iter().filter_map(|event| event.pointer(delta)?.as_str()).collect();
        assert_eq!(text, expected, "{route}");
        let end = events.last().unwrap();
        assert_eq!(end.get("type").unwrap_or(end), last);
    }
}

#[test]
fn the_models_defaults_stand_in_for_what_a_request_leaves_out() {
    let (plain, tuned) = (Server::start(&[]), Server::start_with_defaults(&json!({"top_k": 2}), &[]));
    let text = |server: &Server, extra| {
        server.post(COMPLETIONS, &request(COMPLETIONS, 40, extra)).json()["choices"][0]["text"].clone()
    };
    assert_eq!(text(&tuned, json!({"top_k": null})), text(&plain, json!({"top_k": 2})));
    assert_eq!(text(&tuned, json!({"top_k": 0})), text(&plain, json!({})));
    assert_ne!(text(&tuned, json!({})), text(&plain, json!({})));
}

#[test]
fn a_response_repeats_the_settings_that_were_applied() {
    let server = Server::start_with_defaults(&json!({"top_p": 0.9}), &[]);
    let reply = server.post(RESPONSES, &request(RESPONSES, 2, json!({"temperature": 0.7}))).json();
    assert_eq!([&reply["temperature"], &reply["top_p"]], [0.7, 0.9]);
}

#[test]
fn details_come_with_their_tokens_whole_or_streamed() {
    let server = Server::start(&["--max-kept", "2"]);
    let asking =
        json!({"top_k": 2, "return_entropy": true, "logprob_token_ids": [98, 97], "return_kept": true});
    for route in [CHAT, COMPLETIONS] {
        let mut body = request(route, 5, asking.clone());
        let whole = server.post(route, &body).json()["choices"][0].take();
        assert!(whole["entropy"][4].is_f64() && whole["token_logprobs"][4][1][0] == 97, "{whole}");
        assert_eq!(whole["kept"][4].as_array().unwrap().len(), 2);
        body["stream"] = json!(true);
        let events = server.post(route, &body).events();
        for key in ["entropy", "token_logprobs", "kept"] {
            let streamed = events.iter().filter_map(|event| event["choices"][0][key].as_array()).flatten();
            assert_eq!(Value::from_iter(streamed.cloned()), whole[key]);
        }
        server.post(route, &request(route, 5, json!({"return_kept": true}))).failed(500, "too_many_kept");
    }
    for route in [RESPONSES, MESSAGES] {
        let refusal = server.post(route, &request(route, 5, asking.clone()));
        assert!(refusal.status == 400 && refusal.body.contains("return_entropy"), "{}", refusal.body);
    }
    for bias in [json!(-101), json!("-inf")] {
        let refusal = server.post(CHAT, &request(CHAT, 5, json!({"logit_bias": {"97": bias}})));
        assert!(refusal.status == 400 && refusal.body.contains("logit_bias"), "{}", refusal.body);
    }
}

#[test]
fn a_stop_string_is_named_in_each_dialect() {
    let server = Server::start(&[]);
    let stop = json!({"allowed_token_ids": [97], "stop": "aaa"});
    let [chat, message, response] =
        [CHAT, MESSAGES, RESPONSES].map(|route| server.post(route, &request(route, 9, stop.clone())).json());
    assert_eq!([&chat["choices"][0]["finish_reason"], &chat["choices"][0]["stop_reason"]], ["stop", "aaa"]);
    assert_eq!([&message["stop_reason"], &message["stop_sequence"]], ["stop_sequence", "aaa"]);
    assert_eq!(response["status"], "completed");
}

#[test]
fn chat_streams_n_choices_with_logprobs_and_then_usage() {
    let extra = json!({
        "n": 2, "logprobs": true, "top_logprobs": 3, "stream": true, "stream_options": {"include_usage": true},
    });
    let events = Server::start(&[]).post(CHAT, &request(CHAT, 4, extra)).events();
    for index in 0..2 {
        let choices =
            events.iter().map(|event| &event["choices"][0]).filter(|choice| choice["index"] == index);
        let entries: Vec<_> =
            choices.filter_map(|choice| choice["logprobs"]["content"].as_array()).flatten().collect();
        assert_eq!(entries.len(), 4);
        assert!(
            entries.iter().all(|entry| entry["logprob"].is_f64() && entry["top_logprobs"][2].is_object())
        );
    }
    let usage = json!({"prompt_tokens": 5, "completion_tokens": 8, "total_tokens": 13});
    assert_eq!(events[events.len() - 2]["usage"], usage);
}

#[test]
fn echo_scores_the_prompt() {
    let extra = json!({"echo": true, "logprobs": 1, "prompt_logprobs": 0});
    let reply = Server::start(&[]).post(COMPLETIONS, &request(COMPLETIONS, 2, extra)).json();
    let choice = &reply["choices"][0];
    assert!(choice["text"].as_str().unwrap().starts_with("hello"));
    assert_eq!(choice["logprobs"]["text_offset"], json!([0, 1, 2, 3, 4, 5, 6]));
    assert_eq!([&choice["logprobs"]["token_logprobs"][0], &choice["prompt_logprobs"][0]], [&Value::Null; 2]);
    assert_eq!(choice["prompt_logprobs"][1]["101"]["logprob"], choice["logprobs"]["token_logprobs"][1]);
}

#[test]
fn a_model_without_a_tokenizer_takes_lists_of_ids() {
    let server = Server::start_model(&crate::data("tiny-models/llama3"), &[]);
    let post =
        |prompt: Value| server.post(COMPLETIONS, &request(COMPLETIONS, 6, json!({"prompt": prompt, "n": 2})));
    let (alone, together) = (post(json!([5, 6])).json(), post(json!([[3], [5, 6]])).json());
    assert_eq!(alone["choices"][1]["token_ids"].as_array().unwrap().len(), 6);
    assert_eq!(together["choices"][3]["token_ids"], alone["choices"][1]["token_ids"]);
    post(json!("text")).failed(400, "invalid_request");
    post(json!([[3], [999]])).failed(400, "invalid_request");
    assert_eq!(server.get("/v1/models").json()["data"][0]["id"], "tiny");
}
